"""Reference: stock Megatron on the same logits in fp32."""

import pytest
import torch

from tests.support import gpt
from tests.support.moe import EXPERTS
from tests.support.rank import device
from tests.support.ranks import on_npu, on_reference

KINDS = [
    {"score_function": "sigmoid", "scaling_factor": 2.5},
    {"score_function": "sigmoid", "expert_bias": torch.linspace(0, 1e-3, 64)},
    {"score_function": "softmax", "use_pre_softmax": True},
]


def routes_and_gradients(dtype):
    from megatron.core.transformer.moe import moe_utils

    route = getattr(moe_utils, "topk_routing_with_score_function", None)
    generator, found = torch.Generator().manual_seed(0), []
    order = torch.rand(32, 64, generator=generator).argsort()
    for kind in KINDS:
        # All differ, and bf16 holds each exactly.
        logits = order / 32 + 4 if kind["score_function"] == "sigmoid" else order / 1024
        logits = logits.to(device(), dtype).requires_grad_()
        kind = {k: v.to(device()) if torch.is_tensor(v) else v for k, v in kind.items()}
        weights, chosen, *_ = (route or moe_utils.topk_softmax_with_capacity)(logits, 4, **kind)
        assert weights.dtype == dtype
        weights.backward((order % 7).to(weights))
        found.append((chosen, weights.detach().bfloat16(), logits.grad.bfloat16()))
    return found


def in_bf16():
    config = {**EXPERTS, "moe_router_score_function": "sigmoid"}
    gpt.train(gpt.Job(steps=1, batch=1, dtype=torch.bfloat16, config=config))
    return routes_and_gradients(torch.bfloat16)


@pytest.mark.feature("Routing by 16-bit logits")
def test_close_logits_do_not_tie():
    (expected,) = on_reference(routes_and_gradients, torch.float32, init=False)
    torch.testing.assert_close(on_npu(in_bf16)[0], expected)
