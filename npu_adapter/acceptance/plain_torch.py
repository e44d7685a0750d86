"""Layers that are written in plain torch, on the device against themselves on the host.

They have no kernel to doubt, but they use operators that few other jobs do. Where
flash-linear-attention's kernels take their place, they are the reference for those.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from npu_adapter.acceptance.comparison import compare, margin, noise, same
from npu_adapter.acceptance.definition import check, expect
from npu_adapter.ops.expert_bias import add_expert_bias
from npu_adapter.ops.fallback import fallbacks
from npu_adapter.ops.hadamard import hadamard_transform
from npu_adapter.ops.masked_writes import MaskedFills
from npu_adapter.ops.ssm import fla_kernels
from npu_adapter.ops.ssm.convolution import causal_conv1d, convolve
from npu_adapter.ops.ssm.gated_delta_rule import chunk_gated_delta_rule, l2norm
from npu_adapter.ops.ssm.mamba_scan import mamba_chunk_scan_combined

_TOKENS = 300  # Two chunks and a part.
_DTYPES = (torch.bfloat16, torch.float32)
#: One sequence, and a pack with an empty sequence and padding.
_BOUNDS = None, [0, 1, 1, 67, 200, 290]


def _expecting_plain_torch(function: Callable[..., Any]) -> Callable[..., Any]:
    """Its fallbacks do not fail the check."""

    @functools.wraps(function)
    def call(*args: Any) -> Any:
        before = fallbacks.copy()
        try:
            return function(*args)
        finally:
            fallbacks.clear()
            fallbacks.update(before)

    return call


@check("the gated delta rule in chunks", "gated_delta_net", group="kernels")
def gated_delta_net() -> str:
    @_expecting_plain_torch
    def run(q: Tensor, k: Tensor, v: Tensor, g: Tensor, beta: Tensor) -> Tensor:
        # With a state it is ours, also where flash-linear-attention's is turned on.
        return chunk_gated_delta_rule(q, k, v, g, beta, output_final_state=True)[0]

    q, k, v = noise(3, 1, _TOKENS, 2, 16)
    g, beta = torch.rand(2, 1, _TOKENS, 2)
    inputs = {"q": q, "k": functional.normalize(k, dim=-1), "v": v, "g": -g / 4, "beta": beta}
    return margin(compare(run, run, inputs, _DTYPES), *_convolution_errors())


def _convolution_errors() -> list[float]:
    """Half precision runs on conv1d, whose tiling depends on the length of a row."""

    def error(tokens: int, is_packed: bool) -> float:
        @_expecting_plain_torch
        def run(x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
            seq_idx = (torch.arange(tokens) // 97)[None].to(x.device) if is_packed else None
            return convolve(x, weight, bias, "silu", seq_idx)

        taps = {"x": noise(1, tokens, 32), "the weight": noise(32, 4), "the bias": noise(32)}
        return compare(run, run, taps, _DTYPES)

    return [error(_TOKENS, True), error(2**15 + 1, False)]


@check("Mamba-2's convolution and scan in chunks", "mamba", group="kernels")
def mamba() -> str:
    @_expecting_plain_torch
    def scan(x: Tensor, dt: Tensor, b: Tensor, c: Tensor) -> Tensor:
        y = mamba_chunk_scan_combined(x, dt, -x.new_ones(2), b, c, chunk_size=64)
        assert isinstance(y, Tensor)
        return y

    x, b, c = noise(3, 1, _TOKENS, 2, 16)
    inputs = {"x": x, "dt": torch.rand(1, _TOKENS, 2) / 4, "B": b, "C": c}
    return margin(compare(scan, scan, inputs, _DTYPES), *_convolution_errors())


def _against_ours(patch: str, function: Callable[..., Any], inputs: dict[str, Tensor]) -> str:
    """With its patch on, the device takes flash-linear-attention's route and the host ours."""
    half = torch.bfloat16, torch.float16
    expect(fla_kernels.takes(patch, noise(1).to("npu", half[0])), f"{patch} is not in use")

    def error(bounds: list[int] | None) -> float:
        def on_device(*tensors: Tensor) -> Tensor:
            return function(*tensors, cu_seqlens=bounds)[0]

        on_host = _expecting_plain_torch(on_device)
        return compare(on_device, on_host, inputs, half)

    return margin(*map(error, _BOUNDS))


@check("flash-linear-attention's gated delta rule equals ours", "fla_delta_rule", group="kernels")
def fla_delta_rule() -> str:
    q, k = functional.normalize(noise(2, 1, _TOKENS, 4, 128), dim=-1)
    g, beta = torch.rand(2, 1, _TOKENS, 4)
    v = noise(1, _TOKENS, 4, 128)
    return _against_ours(
        "fla_delta_rule",
        chunk_gated_delta_rule,
        {"q": q, "k": k, "v": v, "g": -g / 4, "beta": beta},
    )


@check("flash-linear-attention's convolution equals ours", "fla_convolution", group="kernels")
def fla_convolution() -> str:
    inputs = {"x": noise(1, _TOKENS, 1024), "the weight": noise(1024, 4), "the bias": noise(1024)}
    return _against_ours(
        "fla_convolution", functools.partial(causal_conv1d, activation="silu"), inputs
    )


@check("flash-linear-attention's l2norm equals ours", "fla_l2norm", group="kernels")
def fla_l2norm() -> str:
    inputs = {"x": noise(1, _TOKENS, 4, 128)}
    return _against_ours("fla_l2norm", lambda x, cu_seqlens: [l2norm(x)], inputs)


@check("each expert's bias is added by a matmul", "grouped_matmul", group="kernels")
def expert_bias() -> str:
    def run(rows: Tensor, biases: Tensor, weights: Tensor) -> Tensor:
        return add_expert_bias(rows, biases.unbind(), [130, 0, 70], weights)

    inputs = {"the rows": noise(200, 96), "the biases": noise(3, 96), "the weights": noise(200, 1)}
    return margin(compare(run, run, inputs, _DTYPES))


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
