"""Reference: stock Megatron, with a hook that copies each row-parallel linear's result."""

import pytest

from tests.support import specs
from tests.support.checkpoints import without
from tests.support.errors import error_of
from tests.support.optimizers import fresh
from tests.support.rank import megatron_release, on_npu_side
from tests.support.ranks import on_npu, on_reference
from tests.support.releases import layer_specs
from tests.support.runs import assert_same_run

EXPERTS = {"num_moe_experts": 4, "moe_router_load_balancing_type": "none"}


class Steered(specs.Trainer):
    """A hook doubles the attention's result in place. From 0.15 there are experts with biases."""

    def __init__(self, job):
        if megatron_release() >= (0, 15):
            job = specs.configured(job, **EXPERTS, expert_tensor_parallel_size=1)
            job = job.but(groups={"expert_tensor_parallel_size": 1})
        super().__init__(job)
        for name, module in self.gpt.named_modules():
            if name.endswith(("linear_proj", "linear_fc2")) and not on_npu_side():
                module.register_forward_hook(lambda _, x, y: (y[0].clone(), y[1]))
            if name.endswith("linear_proj"):
                module.register_forward_hook(lambda _, x, y: (y[0].mul_(2), y[1]))


def train(jobs):
    return [fresh(job, Steered).run(job.steps) for job in jobs]


@pytest.mark.feature("Sequential experts with biases")
def test_training_matches_stock_with_whole_and_split_layers():
    job = specs.MODELS["gpt"]
    jobs = [job.but(spec=spec) for spec in layer_specs()]
    jobs.append(specs.configured(jobs[-1].but(tp=2), sequence_parallel=True))
    (stock,) = on_reference(train, [job])[0]
    for run in on_npu(train, jobs, world=2)[0]:
        assert_same_run(run, stock)


def test_off_autograd_refuses():
    error = on_npu(without, "row_output", error_of, train, [specs.MODELS["gpt"]])[0]
    assert "is a view and is being modified inplace" in error
