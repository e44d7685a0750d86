"""Reference: stock Megatron on one rank, without FSDP."""

import pytest

from tests.support import gpt, stock_mends
from tests.support.moe import EXPERTS
from tests.support.rank import on_npu_side
from tests.support.ranks import on_npu, on_reference
from tests.support.runs import assert_same_run

# 0.14 reads a private part of the device mesh that newer torch lacks.
pytestmark = pytest.mark.megatron(since="0.15")

DENSE = gpt.Job(steps=2)
MOE = DENSE.but(config=EXPERTS)
SPREAD = DENSE.but(config={**EXPERTS, "expert_model_parallel_size": 2})


class Trainer(gpt.Trainer):
    """The last layer's output projection is frozen."""

    def build_gpt(self):
        model = super().build_gpt()
        model.decoder.layers[-1].self_attention.linear_proj.requires_grad_(False)
        return model

    def distribute(self, module):
        from megatron.core import distributed

        if not on_npu_side():
            return super().distribute(module)
        from megatron.core.distributed.fsdp.mcore_fsdp_adapter import FullyShardedDataParallel

        settings = dict(self.job.ddp)
        no_sync = settings.pop("no_sync", False)
        self.ddp_config = distributed.DistributedDataParallelConfig(
            use_megatron_fsdp=True, use_distributed_optimizer=True, **settings
        )
        model = FullyShardedDataParallel(self.config, self.ddp_config, module)
        self.config.finalize_model_grads_func = distributed.finalize_model_grads
        self.config.no_sync_func = model.no_sync if no_sync else None
        return model


def sharded(job, strategy, **ddp):
    ddp = {"data_parallel_sharding_strategy": strategy, **ddp}
    return job.but(distributed_optimizer=True, ddp=ddp)


def train_each(jobs):
    from megatron.core import parallel_state

    if not on_npu_side():
        stock_mends.let_the_router_run()
    runs = []
    for job in jobs:
        runs.append(Trainer(job).run(job.steps))
        parallel_state.destroy_model_parallel()
    return runs


def assert_as_stock(stock_job, jobs):
    (stock,) = on_reference(train_each, [stock_job])[0]
    for run in on_npu(train_each, jobs, world=2)[0]:
        assert_same_run(run, stock)


@pytest.mark.megatron(since="0.16")
@pytest.mark.feature("Megatron-FSDP with experts on all ranks")
def test_experts_in_a_group_of_one_rank_get_their_gradient_once():
    assert_as_stock(MOE, [sharded(SPREAD, how) for how in ("optim_grads_params", "no_shard")])


@pytest.mark.slow
def test_gradients_that_are_not_sharded_are_reduced_once():
    ways = [
        {"overlap_grad_reduce": overlap, "no_sync": no_sync}
        for overlap, no_sync in [(True, True), (True, False), (False, True)]
    ]
    ways.append({"gradient_reduce_div_fusion": False})
    assert_as_stock(DENSE, [sharded(DENSE, "optim", **way) for way in ways])
