"""Rotary position embedding on ``npu_rotary_mul``."""

from __future__ import annotations

from collections.abc import Hashable
from typing import Any

import torch
import torch_npu
from torch import Tensor

from npu_adapter.ops.fallback import falls_back, kernel_takes
from npu_adapter.ops.guard import rounded, rowwise

_WIDTH_LIMIT = 896
_BATCH_AND_HEADS_LIMIT = 1000


def rotate(x: Tensor, cos: Tensor, sin: Tensor, interleaved: bool = False) -> Tensor:
    """Rotate the pairs in the last dimension of ``[s, b, n, d]``: neighbours, or its two halves.

    `cos` and `sin` broadcast to `x`, and lie between -1 and 1. The result has the dtype of `x`.
    """
    if not cos.dtype == sin.dtype == x.dtype:
        cos, sin = cos.to(x.dtype), sin.to(x.dtype)
    if (
        not x.numel()
        or not kernel_takes("npu_rotary_mul", x)
        or ((why := _why_not(x, cos, sin, interleaved)) and falls_back("npu_rotary_mul", why))
    ):
        return x * cos + rowwise.quarter_turn(x, interleaved) * sin
    mode = "interleave" if interleaved else "half"
    return _Rotate.apply(x.contiguous(), cos.contiguous(), sin.contiguous(), mode)


def _why_not(x: Tensor, cos: Tensor, sin: Tensor, interleaved: bool) -> str | None:
    if x.dim() != 4:
        return f"the input has {x.dim()} dimensions"
    length, batch, heads, width = x.shape
    shapes = [(length, 1, 1, width), *([] if interleaved else [(length, batch, 1, width), x.shape])]
    if cos.shape not in shapes or sin.shape != cos.shape:
        return "the angles are not broadcast as the kernel needs"
    if cos.requires_grad or sin.requires_grad:
        return "the angles are trained"
    if width >= _WIDTH_LIMIT:
        return f"the rotary size is {_WIDTH_LIMIT} or more"
    if (batch * heads if interleaved else max(batch, heads)) >= _BATCH_AND_HEADS_LIMIT:
        return f"batch {'times' if interleaved else 'or'} heads is {_BATCH_AND_HEADS_LIMIT} or more"
    return None


def _kind(x: Tensor, cos: Tensor, sin: Tensor, mode: str) -> Hashable:
    length, batch, heads, width = x.shape
    shared = cos.shape[1] == 1, cos.shape[2] == 1
    return x.dtype, rounded(length), rounded(batch), heads, width, shared, mode


_forward = rowwise.by_rows(
    "npu_rotary_mul", "rope", lambda *args: torch_npu.npu_rotary_mul(*args), rowwise.rotate, _kind
)
_backward = rowwise.by_rows(
    "npu_rotary_mul_backward",
    "rope",
    lambda grad, *others: torch_npu.npu_rotary_mul_backward(grad, grad, *others)[0],
    rowwise.rotate_backward,
    _kind,
)


class _Rotate(torch.autograd.Function):
    """torch_npu's own formula keeps the input, which only the gradients of the angles need."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, cos: Tensor, sin: Tensor, mode: str) -> Tensor:
        ctx.save_for_backward(cos, sin)
        ctx.mode = mode
        return _forward(x, cos, sin, mode)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        if torch.is_grad_enabled():  # A second derivative may follow, and the kernel has none.
            cos, sin = ctx.saved_tensors
            turned = rowwise.quarter_turn(grad * sin, ctx.mode == "interleave")
            return grad * cos - turned, None, None, None
        return _backward(grad.contiguous(), *ctx.saved_tensors, ctx.mode), None, None, None
