"""Reference: stock Megatron on the same sequences without their padding."""

import pytest

from tests.support import stock_mends
from tests.support.auxiliary_losses import Trainer, routed
from tests.support.rank import on_npu_side
from tests.support.ranks import on_npu, on_reference

pytestmark = pytest.mark.megatron(since="0.16")


BIASED = {"moe_router_enable_expert_bias": True, "moe_router_score_function": "sigmoid"}


def tokens_per_expert(job):
    if not on_npu_side():
        stock_mends.let_the_router_run()
    trainer = Trainer(job)
    trainer.gpt(**trainer.model_inputs(trainer.micro_batches()[0]))
    return trainer.gpt.decoder.layers[0].mlp.router.local_tokens_per_expert.tolist()


def test_the_expert_bias_skips_padding():
    (found,) = on_npu(tokens_per_expert, routed("none", **BIASED).but(counted=(0, 11), padded=True))
    (stock,) = on_reference(tokens_per_expert, routed("none", **BIASED).but(sequence=11))
    sequences, tokens, experts = 2, 11, 2
    assert found == stock and sum(found) == sequences * tokens * experts


def gradient_of_padding():
    trainer = Trainer(routed("aux_loss").but(counted=(0, 0), padded=True))
    losses = trainer.gpt(**trainer.model_inputs(trainer.micro_batches()[0]))
    (losses * trainer.mask).sum().backward()
    return trainer.gpt.decoder.layers[0].mlp.router.weight.main_grad


def test_a_micro_batch_of_padding_has_no_gradient():
    assert not on_npu(gradient_of_padding)[0].any()
