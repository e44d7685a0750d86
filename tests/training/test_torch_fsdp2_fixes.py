"""--use-torch-fsdp2: checkpoints that stock Megatron shuffled, and a loss by tokens."""

import pytest
import torch

from tests.parity.test_torch_fsdp2 import JOB, ShardedTrainer
from tests.support import fsdp, gpt
from tests.support.checkpoints import assert_same
from tests.support.optimizers import fresh
from tests.support.ranks import on_npu, on_reference
from tests.support.runs import assert_same_run

GATED = [JOB.but(tp=tp, config={"add_bias_linear": True}) for tp in (1, 2)]


def weights_of(model):
    return model.sharded_state_dict(metadata=gpt.checkpoint_metadata())


def save_gated(folder):
    for index, job in enumerate(GATED):
        fsdp.save(weights_of(fresh(job, ShardedTrainer).gpt), folder / str(index))


def load_gated(folder):
    for index, job in enumerate(GATED):
        model = fresh(job.but(tp=1)).gpt
        expected = {name: p.detach().clone() for name, p in model.named_parameters()}
        for parameter in model.parameters():
            parameter.detach().zero_()
        model.load_state_dict(fsdp.load(weights_of(model), folder / str(index)))
        assert_same(dict(model.named_parameters()), expected)


@pytest.mark.megatron(since="0.14", until="0.18")
@pytest.mark.parametrize("disable", [["torch_fsdp2"], []], ids=["shuffled", "in order"])
@pytest.mark.slow
def test_swiglu_is_read_in_order_whoever_saved_it(tmp_path, disable):
    on_npu(save_gated, tmp_path, world=4, disable=disable)
    on_npu(load_gated, tmp_path)


class ByTokens:
    def loss(self, token_losses):
        count = torch.tensor(token_losses.numel(), dtype=torch.int, device=token_losses.device)
        return token_losses.sum(), count, {"loss": token_losses.detach().mean()}


def by_tokens(sharded):
    kind = type("Trainer", (ByTokens, ShardedTrainer if sharded else gpt.Trainer), {})
    return kind(JOB.but(config={"calculate_per_token_loss": True})).run(2)


def test_a_loss_by_tokens_is_divided_by_their_number():
    assert_same_run(on_npu(by_tokens, True, world=2)[0], on_reference(by_tokens, False)[0])
