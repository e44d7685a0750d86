"""Reference: the same model's pass over the whole sequence, which reads no copy of a weight."""

import contextlib

import pytest
import torch

from tests.parity.test_mamba import JOB, hybrid_model
from tests.support.checkpoints import without
from tests.support.gpt import fill_weights, start_megatron, transformer_config
from tests.support.ranks import on_npu

pytestmark = pytest.mark.megatron(since="0.18")


@torch.no_grad()
def decoding_error(model):
    from megatron.core.inference import contexts, utils

    tokens = torch.arange(12, device="npu")[None]
    whole = model(tokens, tokens, None, runtime_gather_output=True)
    context, mode = contexts.StaticInferenceContext(1, 32), getattr(utils, "InferenceMode", None)
    with mode.active() if mode else contextlib.nullcontext():
        for part in tokens.split([11, 1], 1):
            last = model(part, part, None, inference_context=context, runtime_gather_output=True)
            context.sequence_len_offset += part.shape[1]
            context.enable_decode_mode()
    return (last[:, -1] - whole[:, -1]).abs().max().item()


def errors_after_refits():
    start_megatron()
    model = hybrid_model(transformer_config(JOB), pattern="M-").to("npu").eval()
    fill_weights(model)
    decay = model.decoder.layers[0].mixer.A_log

    def after_a_refit(change):
        decoding_error(model)
        decay.data.add_(change)  # Leaves the version counter as it is, like a collective.
        return decoding_error(model)

    return after_a_refit(-6), without("mamba_decode_cache", after_a_refit, 9)


@pytest.mark.feature("Mamba-2: decoding after a refit")
def test_decoding_follows_a_refit_in_eval_mode():
    ((patched, stock),) = on_npu(errors_after_refits)
    assert patched < 1e-5 and stock > 1e-4
