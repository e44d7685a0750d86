"""Layers that are written in plain torch, on the device against themselves on the host.

They have no kernel to doubt, but they use operators that few other jobs do.
"""

from __future__ import annotations

import torch
from torch import Tensor
from torch.nn import functional

from npu_adapter.acceptance.comparison import compare, margin, noise, same
from npu_adapter.acceptance.definition import check
from npu_adapter.ops.hadamard import hadamard_transform
from npu_adapter.ops.masked_writes import MaskedFills
from npu_adapter.ops.ssm.convolution import convolve
from npu_adapter.ops.ssm.gated_delta_rule import chunk_gated_delta_rule
from npu_adapter.ops.ssm.mamba_scan import mamba_chunk_scan_combined

_TOKENS = 150  # Two chunks and a part.
_DTYPES = (torch.bfloat16, torch.float32)


@check("the gated delta rule in chunks", "gated_delta_net", group="kernels")
def gated_delta_net() -> str:
    def run(q: Tensor, k: Tensor, v: Tensor, g: Tensor, beta: Tensor) -> Tensor:
        return chunk_gated_delta_rule(q, k, v, g, beta)[0]

    q, k, v = noise(3, 1, _TOKENS, 2, 16)
    g, beta = torch.rand(2, 1, _TOKENS, 2)
    inputs = {"q": q, "k": functional.normalize(k, dim=-1), "v": v, "g": -g / 4, "beta": beta}
    return margin(compare(run, run, inputs, _DTYPES))


@check("Mamba-2's convolution and scan in chunks", "mamba", group="kernels")
def mamba() -> str:
    def convolution(x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
        return convolve(x, weight, bias, "silu")

    def scan(x: Tensor, dt: Tensor, b: Tensor, c: Tensor) -> Tensor:
        y = mamba_chunk_scan_combined(x, dt, -x.new_ones(2), b, c, chunk_size=64)
        assert isinstance(y, Tensor)
        return y

    taps = {"x": noise(1, _TOKENS, 32), "the weight": noise(32, 4), "the bias": noise(32)}
    x, b, c = noise(3, 1, _TOKENS, 2, 16)
    inputs = {"x": x, "dt": torch.rand(1, _TOKENS, 2) / 4, "B": b, "C": c}
    return margin(
        compare(convolution, convolution, taps, _DTYPES), compare(scan, scan, inputs, _DTYPES)
    )


@check("the Hadamard transform", "sparse_attention", group="kernels")
def hadamard() -> str:
    return margin(compare(hadamard_transform, hadamard_transform, {"x": noise(8, 128)}, _DTYPES))


@check("the rows of another shard's tokens are zeroed by a fill", "embedding", group="kernels")
def masked_rows() -> None:
    rows, mask = noise(2, 200, 96), noise(2, 200) > 0
    on_device = rows.to("npu")
    with MaskedFills():
        on_device[mask.to("npu"), :] = 0.0
    same("the masked rows", on_device, rows * ~mask[..., None])
