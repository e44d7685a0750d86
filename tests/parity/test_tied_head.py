"""Reference: the uninterrupted run, and stock Megatron on one rank."""

import pytest

from tests.support.differential import Case, CaseTrainer, faults
from tests.support.errors import error_of
from tests.support.ranks import RankFailure, on_npu

pytestmark = pytest.mark.megatron(since="0.14")

MTP = {"mtp_num_layers": 1, "mtp_loss_scaling_factor": 1.0}


def trainer_for(layout):
    return CaseTrainer(Case(layout=layout, both=MTP, tied=True, wrapper="distributed optimizer"))


def save_and_resume(folder):
    first = trainer_for("pp")
    first.run(1)
    first.save(folder)
    runs = [first.run(2)]
    for layout in ("pp", "dp"):
        resumed = trainer_for(layout)
        resumed.load(folder)
        runs.append(resumed.run(2))
    return runs


@pytest.mark.feature("Checkpoints of tied embeddings with multi-token prediction")
@pytest.mark.deterministic
def test_a_pipeline_resumes_exactly_and_also_on_one_stage(tmp_path):
    straight, resumed, unsplit = on_npu(save_and_resume, tmp_path, world=2)[1]
    assert resumed == straight
    for measure, values in straight.items():
        assert unsplit[measure] == pytest.approx(values, rel=1e-5)


def test_gradients_match_stock_when_their_reduction_overlaps():
    case = Case(layout="pp", both=MTP, tied=True, ddp={"overlap_grad_reduce": True})
    assert faults([case]) == [[]]


def state_without_the_patch():
    import npu_adapter

    trainer = trainer_for("pp")
    npu_adapter.undo("tied_head")
    trainer.sharded_state()


def test_off_the_last_stage_has_no_state():
    with pytest.raises(RankFailure, match=r"(?s)AssertionError.*output_layer\.weight"):
        on_npu(state_without_the_patch, world=2)


def test_learned_positions_are_refused_on_every_stage():
    case = Case("gpt", layout="pp", both=MTP)
    for error in on_npu(error_of, CaseTrainer, case, world=2):
        assert "second table of learned positions" in error
