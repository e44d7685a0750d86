"""`compare` raises no false alarm over the differential test's draws, with stock Megatron first.

``TEST_DRAWS=1000-1499`` runs those seeds in place of the usual ones. With ``-s`` it prints how
close each stage came to its limit.
"""

import os

import pytest

from tests.support.recording import compared, record_ours, record_stock
from tests.training.test_differential import PER_START, draw, groups_of_seeds

GROUPS = [(range(2), ()), (range(2, 100), [pytest.mark.slow, pytest.mark.long])]
STARTS = [
    pytest.param(seeds[i : i + PER_START], marks=marks, id=f"from seed {seeds[i]}")
    for seeds, marks in (groups_of_seeds() if os.environ.get("TEST_DRAWS") else GROUPS)
    for i in range(0, len(seeds), PER_START)
]


@pytest.mark.parametrize("seeds", STARTS)
def test_right_jobs_agree(seeds, tmp_path):
    cases = {seed: draw(seed) for seed in seeds}
    stock = record_stock(tmp_path, cases)
    # Every fourth is recorded on its own, and so without replay.
    runs = [(tmp_path / str(s), stock[s] if s % 4 != 3 else None, cases[s], None) for s in seeds]
    errors, alarms = record_ours(runs), []
    for seed, (out, against, case, _) in zip(seeds, runs, strict=True):
        if out in errors:
            alarms.append(f"TEST_DRAWS={seed} fails on {case}\n{errors[out]}")
            continue
        report = compared(stock[seed], out)
        print(seed, report["precision"], {s: r["closest"] for s, r in report["stages"].items()})
        if not report["agree"]:
            alarms.append(f"TEST_DRAWS={seed} repeats {case}\n{report['first']}")
        else:
            assert report["steps"] == 2 and (not against or report["notes"] == []), seed
            assert report["stages"]["forward"]["compared"] > 20, seed
    if alarms:
        pytest.fail("\n\n".join(alarms), pytrace=False)
