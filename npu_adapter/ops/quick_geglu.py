"""gpt-oss's activation on the SwiGLU kernel.

For the halves a and b of a row it is ``a sigmoid(1.702 a) (b + offset)``, after a is clamped from
above and b from both sides. That is the SwiGLU of ``[1.702 a, b + offset]``, over 1.702.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from npu_adapter.ops.device_cache import device_cache
from npu_adapter.ops.swiglu import swiglu


def quick_geglu(x: Tensor, weights: Tensor, offset: float, limit: float | None) -> Tensor:
    """`weights` hold one number for each row of `x`, and scale the result."""
    if x.dim() < 2 or x.shape[-1] % 2:
        raise ValueError(f"GEGLU needs rows of even length, but the input is {list(x.shape)}.")
    slope, rows = _constants(x.shape[-1] // 2, offset, limit, x.dtype, x.device)
    y = swiglu(_Prepared.apply(x.flatten(0, -2), *rows), None, weights.reshape(-1, 1) / slope)
    return y.view(*x.shape[:-1], y.shape[-1])


@device_cache(maxsize=16)
def _constants(
    half: int, offset: float, limit: float | None, dtype: torch.dtype, device: torch.device
) -> tuple[float, Sequence[Tensor]]:
    """The slope as `dtype` holds it. bf16's 1.703 moves the gate by under 0.0002."""
    pairs = [(1.702, 1.0), (0.0, offset)]
    if limit is not None:
        pairs += [(torch.finfo(dtype).min, -limit), (limit, limit)]
    with torch.inference_mode(False):
        rows = torch.tensor(pairs, dtype=dtype, device="cpu").repeat_interleave(half, 1)
        return torch.tensor(1.702, dtype=dtype, device="cpu").item(), rows.to(device).unbind()


class _Prepared(torch.autograd.Function):
    """Works on whole rows, since CANN would copy each half first. Keeps one byte for a number."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, scale: Tensor, shift: Tensor, *bounds: Tensor) -> Tensor:
        clamped = x.clamp(*bounds) if bounds else x
        is_cut = clamped != x if bounds and ctx.needs_input_grad[0] else None
        ctx.save_for_backward(scale, is_cut)
        return torch.addcmul(shift, clamped, scale)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        scale, is_cut = ctx.saved_tensors
        grad = grad * scale
        grad = grad if is_cut is None else grad.masked_fill_(is_cut, 0)
        return grad, *[None] * (len(ctx.needs_input_grad) - 1)
