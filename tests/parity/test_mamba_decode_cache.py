"""Reference: stock Megatron's pass over the whole sequence, which reads no copy of a weight."""

import contextlib

import pytest
import torch

from tests.parity.test_mamba import JOB, hybrid_model
from tests.support.checkpoints import without
from tests.support.gpt import fill_weights, start_megatron, transformer_config
from tests.support.rank import device
from tests.support.ranks import on_npu, on_reference

pytestmark = pytest.mark.megatron(since="0.18")


def decoded(model, tokens):
    from megatron.core.inference import contexts, utils

    context, mode = contexts.StaticInferenceContext(1, 32), getattr(utils, "InferenceMode", None)
    with mode.active() if mode else contextlib.nullcontext():
        for part in tokens.split([11, 1], 1):
            last = model(part, part, None, inference_context=context, runtime_gather_output=True)
            context.sequence_len_offset += part.shape[1]
            context.enable_decode_mode()
    return last


def whole(model, tokens):
    return model(tokens, tokens, None, runtime_gather_output=True)


@torch.no_grad()
def last_logits_after_a_refit(logits_of):
    start_megatron()
    model = hybrid_model(transformer_config(JOB), pattern="M").to(device()).eval()
    fill_weights(model)
    tokens = torch.arange(12, device=device())[None]
    logits_of(model, tokens)
    # Leaves the version counter as it is, like a collective.
    model.decoder.layers[0].mixer.A_log.data.add_(3)
    return logits_of(model, tokens)[:, -1]


@pytest.mark.feature("Mamba-2: decoding after a refit")
def test_decoding_follows_a_refit_in_eval_mode():
    (expected,) = on_reference(last_logits_after_a_refit, whole)
    (patched,) = on_npu(last_logits_after_a_refit, decoded)
    (stale,) = on_npu(without, "mamba_decode_cache", last_logits_after_a_refit, decoded)
    assert (patched - expected).abs().max() < 1e-5 and (stale - expected).abs().max() > 1e-4
