"""Reference: stock Megatron's allgather dispatcher, which counts its rows, on the same routes."""

import pytest
import torch

from tests.support import gpt
from tests.support.moe import moe_job
from tests.support.rank import device
from tests.support.ranks import RankFailure, on_npu, on_reference

pytestmark = pytest.mark.megatron(since="0.17")


def train(dispatcher, experts_over=1, patched=True):
    from megatron.core.transformer.moe.router_replay import RouterReplay, RouterReplayAction

    if not patched:
        import npu_adapter

        npu_adapter.undo("router_replay")
    job = moe_job(
        moe_enable_routing_replay=True,
        moe_grouped_gemm=False,
        moe_token_dispatcher_type=dispatcher,
        expert_model_parallel_size=experts_over,
    )
    trainer = gpt.Trainer(job.but(batch=2))
    routes = torch.tensor([[1, 2], [3, 0]] * 7 + [[0, 0]] * 2, device=device())
    RouterReplay.set_replay_data([routes, routes])
    RouterReplay.set_global_router_replay_action(RouterReplayAction.REPLAY_FORWARD)
    return trainer.run(2), {name: p.main_grad for name, p in trainer.gpt.named_parameters()}


@pytest.mark.feature("Replayed routes")
def test_an_expert_that_is_named_twice_gets_the_token_once():
    found = on_npu(train, "alltoall", 2, world=2, disable=["token_permute"])
    expected = on_reference(train, "allgather", 2, world=2)
    torch.testing.assert_close(list(found), list(expected))


def test_off_the_sizes_do_not_fit():
    with pytest.raises(RankFailure, match=r"(?i)split|size"):
        # That patch counts the rows too.
        on_npu(train, "alltoall", 1, False, disable=["token_permute"])
