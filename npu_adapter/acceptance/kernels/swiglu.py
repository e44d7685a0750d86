"""``npu_swiglu`` and its backward."""

from __future__ import annotations

import torch
import torch_npu
from torch import Tensor

from npu_adapter.acceptance.comparison import bf16_noise, close, compare, margin, noise
from npu_adapter.acceptance.definition import check, probe
from npu_adapter.ops.quick_geglu import quick_geglu
from npu_adapter.ops.swiglu import swiglu


def plain_swiglu(x: Tensor) -> Tensor:
    gate, linear = x.chunk(2, -1)
    return gate * gate.sigmoid() * linear


@check("npu_swiglu, also with a bias and routing weights", "swiglu", name="swiglu")
def with_and_without_bias() -> str:
    x = {"the input": noise(33, 2, 256)}
    return margin(
        compare(swiglu, plain_swiglu, x),
        compare(
            swiglu,
            lambda x, bias, weights: plain_swiglu(x + bias) * weights,
            {**x, "the bias": noise(256), "the weights": noise(33, 2, 1)},
        ),
    )


@check("fp32 routing weights scale bf16 rows", "swiglu", name="routing_weights")
def wide_weights() -> str:
    """Rows of Qwen3's and Mixtral's experts. The backward kernel cuts the wider into pieces."""
    errors = []
    for rows, width in (300, 768), (5, 14336):
        errors.append(
            compare(
                lambda x, weights: swiglu(x, None, weights.float()),
                lambda x, weights: plain_swiglu(x) * weights,
                {"the input": noise(rows, 2 * width), "the weights": noise(rows, 1)},
                [torch.bfloat16],
            )
        )
    return margin(*errors)


@check("gpt-oss's clamped activation on npu_swiglu", "swiglu", name="quick_geglu")
def clamped() -> str:
    def plain(x: Tensor, weights: Tensor) -> Tensor:
        gate, linear = x.clamp(max=1.5).chunk(2, -1)
        return gate * (1.702 * gate).sigmoid() * (linear.clamp(min=-1.5) + 1) * weights

    inputs = {"the input": noise(66, 256), "the weights": noise(66, 1)}
    return margin(compare(lambda x, weights: quick_geglu(x, weights, 1.0, 1.5), plain, inputs))


@probe("npu_swiglu takes strided input")
def strided_swiglu() -> None:
    x, on_host = bf16_noise(128, 32)
    close("the result", torch_npu.npu_swiglu(x.t(), -1), plain_swiglu(on_host.t()), torch.bfloat16)
