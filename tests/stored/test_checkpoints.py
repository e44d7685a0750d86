"""Checkpoints that a release wrote resume on today's code."""

import json
import re

import pytest
from torch import nn

from npu_adapter.patches.te.optimizer_state import earlier_places
from tests.stored import checkpoints
from tests.stored.recorded import RELEASES, on_same_megatron, saved_by
from tests.support.ranks import compared_with


def cases():
    for release, facts in RELEASES.items():
        for case in facts["checkpoints"]:
            kinds = ["core", "training"] if case.startswith("pretrain") else ["core"]
            marks = [on_same_megatron(release, kind) for kind in kinds]
            marks += [pytest.mark.slow] * (case in checkpoints.RARE_CASES or release == "536c5cf")
            yield pytest.param(release, case, marks=marks)


@pytest.mark.parametrize(("release", "case"), list(cases()))
def test_resumes_with_the_same_state_and_losses(release, case):
    compared_with("what a release computed")
    expected = json.loads((saved_by(release) / "expected.json").read_text())[case]
    # Every weight has its moments and no two are alike, so state in a wrong place shows.
    weights = [key.removesuffix("main") for key in expected["state"] if key.endswith(" main")]
    assert all(key.startswith(tuple(weights)) for key in expected["state"])
    first_rank = [weight for weight in weights if not re.match(r"tp(1|0\w)", weight)]
    for moment in ("exp_avg", "exp_avg_sq"):
        assert len({expected["state"][w + moment] for w in first_rank}) == len(first_rank) > 0

    resumed = checkpoints.run(case, saved_by(release), resume=True)
    assert resumed["state"] == expected["state"]
    tolerance = 5e-3 if "bf16" in case else 1e-4
    assert resumed["losses"] == pytest.approx(expected["losses"], rel=tolerance)


@pytest.mark.slow
@pytest.mark.megatron(since="0.16")
@pytest.mark.parametrize("case", ["mixed_bf16-distributed_torch", "mtp-plain_torch"])
@pytest.mark.deterministic
def test_state_that_is_saved_in_todays_places_is_not_moved(case, tmp_path):
    compared_with("the uninterrupted run")
    straight = checkpoints.run(case, tmp_path, resume=False)
    assert checkpoints.run(case, tmp_path, resume=True) == straight


def test_the_embeddings_copy_is_found_behind_an_earlier_virtual_stage(monkeypatch):
    embedding = nn.ModuleDict({"word_embeddings": nn.Embedding(2, 2)})
    stage = nn.Module()
    stage.embedding, stage.layer, stage.head = embedding, nn.Linear(2, 2), nn.Linear(2, 2)
    monkeypatch.setattr(earlier_places, "STAGES_WITH_A_COPY", [stage])
    live = [
        [nn.Linear(2, 2).weight, stage.layer.weight],
        [embedding.word_embeddings.weight, stage.head.weight],
    ]
    saved = [["head"], ["earlier", "table", "layer"]]
    moved = earlier_places.with_table_in_its_group(saved, live, matched=[1, 0])
    assert moved == [["table", "head"], ["earlier", "layer"]]
