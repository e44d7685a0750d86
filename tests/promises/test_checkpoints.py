"""Checkpoints that a release wrote resume on today's code."""

import json

import pytest

from tests.promises import checkpoints
from tests.promises.recorded import RELEASES, on_same_megatron, saved_by
from tests.support.ranks import compared_with


def cases():
    for release, facts in RELEASES.items():
        for case in facts["checkpoints"]:
            kinds = ["core", "training"] if case.startswith("pretrain") else ["core"]
            yield pytest.param(release, case, marks=[on_same_megatron(release, k) for k in kinds])


@pytest.mark.parametrize(("release", "case"), list(cases()))
def test_resumes_with_the_same_state_and_losses(release, case):
    compared_with("what a release computed")
    expected = json.loads((saved_by(release) / "expected.json").read_text())[case]
    # Every weight has its moments and no two are alike, so state in a wrong place shows.
    weights = [key.removesuffix("main") for key in expected["state"] if key.endswith(" main")]
    assert all(key.startswith(tuple(weights)) for key in expected["state"])
    first_rank = [weight for weight in weights if not weight.startswith("tp1")]
    for moment in ("exp_avg", "exp_avg_sq"):
        assert len({expected["state"][w + moment] for w in first_rank}) == len(first_rank) > 0

    resumed = checkpoints.run(case, saved_by(release), resume=True)
    assert resumed["state"] == expected["state"]
    tolerance = 5e-3 if "bf16" in case else 1e-4
    assert resumed["losses"] == pytest.approx(expected["losses"], rel=tolerance)
