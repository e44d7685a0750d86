"""Reference: stock Megatron on one rank."""

import pytest

from tests.support.checkpoints import without
from tests.support.gpt import Job, train
from tests.support.ranks import RankFailure, on_npu, on_reference
from tests.support.runs import assert_same_run

JOB = Job(steps=2, distributed_optimizer=True)
TWO = {"num_distributed_optimizer_instances": 2}
TWICE = JOB.but(ddp=TWO, groups=TWO)

pytestmark = pytest.mark.megatron(until="0.12")


@pytest.mark.feature("Several instances of the distributed optimizer")
def test_two_instances_have_the_norm_of_one_rank():
    (stock,) = on_reference(train, JOB)
    for run in on_npu(train, TWICE, world=2):
        assert_same_run(run, stock)


def test_off_each_gradient_is_counted_twice():
    with pytest.raises(RankFailure, match="the gradient norm counts it 2 times"):
        on_npu(without, "optimizer_instances", train, TWICE, world=2)
