"""Reference: stock Megatron on one rank, without fusion or overlap."""

import pytest

from tests.support import gpt, stock_mends
from tests.support.moe import EXPERTS
from tests.support.rank import on_npu_side
from tests.support.ranks import on_npu, on_reference
from tests.support.runs import assert_same_run

JOB = gpt.Job(
    steps=2,
    batch=2,
    config={
        **EXPERTS,
        "activation_func_clamp_value": 0.2,
        "moe_shared_expert_intermediate_size": 16,
    },
)
FAST = {
    "bias_activation_fusion": True,
    "moe_shared_expert_overlap": True,
    "sequence_parallel": True,
}


def train(job):
    if not on_npu_side():
        stock_mends.let_the_router_run()
    return gpt.train(job)


@pytest.mark.megatron(since="0.16")
@pytest.mark.feature("Gates, clamps and uneven recomputation")
def test_the_clamp_holds_when_the_fast_paths_are_asked_for():
    found = on_npu(train, JOB.but(tp=2, config=JOB.config | FAST), world=2)[0]
    assert_same_run(found, on_reference(train, JOB)[0])
