"""Reference: stock Megatron's pass over the whole sequences. test_hybrid_generation.py has the
chunked prompts.
"""

import contextlib

import pytest
import torch

from tests.parity.test_mamba import JOB, Hybrid
from tests.support.rank import device
from tests.support.ranks import on_npu, on_reference


@torch.no_grad()
def last_logits(is_decoded):
    from megatron.core.inference import contexts, utils

    with torch.enable_grad():
        model = Hybrid(JOB).gpt
    tokens = torch.arange(24, device=device()).view(2, 12)
    if not is_decoded:
        mask = torch.ones(1, 1, 12, 12, dtype=torch.bool, device=device()).triu(1)
        return model(tokens, tokens, mask)[:, -1]
    context, mode = contexts.StaticInferenceContext(2, 32), getattr(utils, "InferenceMode", None)
    with mode.active() if mode else contextlib.nullcontext():
        for part in tokens.split([11, 1], 1):
            last = model.eval()(
                part, part, None, inference_context=context, runtime_gather_output=True
            )
            context.sequence_len_offset += part.shape[1]
            context.enable_decode_mode()
    return last[:, -1]


@pytest.mark.megatron(since="0.16")
def test_each_request_of_a_static_batch_decodes_from_its_own_state():
    torch.testing.assert_close(on_npu(last_logits, True)[0], on_reference(last_logits, False)[0])
