"""``npu_rms_norm`` and LayerNorm."""

from __future__ import annotations

from functools import partial

import torch
import torch_npu
from torch import Tensor
from torch.nn import functional

from npu_adapter.acceptance.comparison import bf16_noise, close, compare, margin, noise
from npu_adapter.acceptance.definition import check, expect, probe
from npu_adapter.ops import norm, released

EPS = 1e-5


def plain_rms_norm(x: Tensor, weight: Tensor) -> Tensor:
    return x * (x.square().mean(-1, keepdim=True) + EPS).rsqrt() * weight


def plain_layer_norm(x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    return plain_rms_norm(x - x.mean(-1, keepdim=True), weight) + bias


@check("a norm's result gives up its memory, and is back for backward", "recompute")
def recomputed() -> str:
    def squares(x: Tensor, weight: Tensor) -> Tensor:
        normed = released.recomputable(partial(norm.rms_norm, eps=EPS), [x, weight])
        result = normed.square()
        released.release(normed, until=result)
        expect(not normed.untyped_storage().nbytes(), "the norm's result kept its memory")
        return result

    inputs = {"the input": noise(33, 2, 256), "the weight": noise(256)}
    return margin(compare(squares, lambda x, weight: plain_rms_norm(x, weight).square(), inputs))


@check("npu_rms_norm, also with an fp32 weight", "norm")
def rms_norm() -> str:
    # The small rows are those in which epsilon counts.
    x = noise(33, 2, 256) * torch.tensor([1, 0.01])[:, None]
    inputs = {"the input": x, "the weight": noise(256)}
    return margin(
        compare(partial(norm.rms_norm, eps=EPS), plain_rms_norm, inputs),
        compare(
            partial(norm.rms_norm, eps=EPS, zero_centered=True),
            lambda x, weight: plain_rms_norm(x, weight + 1),
            inputs,
        ),
    )


@check("LayerNorm", "norm")
def layer_norm() -> str:
    inputs = {"the input": noise(9, 2, 256) + 3, "the weight": noise(256), "the bias": noise(256)}
    return margin(compare(partial(norm.layer_norm, eps=EPS), plain_layer_norm, inputs))


@probe("npu_rms_norm rounds once, after the weight")
def rms_norm_rounding() -> None:
    (x, x_on_host), (weight, weight_on_host) = bf16_noise(64, 256), bf16_noise(256)
    got = torch_npu.npu_rms_norm(x, weight, EPS)[0].cpu()
    share = (got == plain_rms_norm(x_on_host, weight_on_host).bfloat16()).float().mean()
    expect(share > 0.99, f"{share:.0%} of the results are the nearest bf16 number")


@probe("LayerNorm takes bf16 input with fp32 weights")
def mixed_layer_norm() -> None:
    (x, on_host), weight, bias = bf16_noise(8, 256), noise(256), noise(256)
    got = functional.layer_norm(x, [256], weight.to("npu"), bias.to("npu"), EPS)
    close("the result", got, plain_layer_norm(on_host, weight, bias), torch.bfloat16)
