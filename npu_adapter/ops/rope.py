"""Rotary position embedding on ``npu_rotary_mul``."""

from __future__ import annotations

from typing import Any

import torch
import torch_npu
from torch import Tensor

from npu_adapter.ops.fallback import falls_back, why_not_kernel_input

_WIDTH_LIMIT = 896
_BATCH_AND_HEADS_LIMIT = 1000


def rotate(x: Tensor, cos: Tensor, sin: Tensor, interleaved: bool = False) -> Tensor:
    """Rotate the pairs in the last dimension of ``[s, b, n, d]``: neighbours, or its two halves.

    `cos` and `sin` broadcast to `x`, and lie between -1 and 1. The result has the dtype of `x`.
    """
    cos, sin = cos.to(x.dtype), sin.to(x.dtype)
    if not x.numel() or falls_back("npu_rotary_mul", _why_not(x, cos, sin, interleaved)):
        return x * cos + _quarter_turn(x, interleaved) * sin
    mode = "interleave" if interleaved else "half"
    return _Rotate.apply(x.contiguous(), cos.contiguous(), sin.contiguous(), mode)


def _quarter_turn(x: Tensor, interleaved: bool) -> Tensor:
    pair_dim, pair_shape = (-1, (-1, 2)) if interleaved else (-2, (2, -1))
    first, second = x.unflatten(-1, pair_shape).unbind(pair_dim)
    return torch.stack([-second, first], pair_dim).flatten(-2)


def _why_not(x: Tensor, cos: Tensor, sin: Tensor, interleaved: bool) -> str | None:
    if reason := why_not_kernel_input(x):
        return reason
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


class _Rotate(torch.autograd.Function):
    """torch_npu's own formula keeps the input, which only the gradients of the angles need."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, cos: Tensor, sin: Tensor, mode: str) -> Tensor:
        ctx.save_for_backward(cos, sin)
        ctx.mode = mode
        return torch_npu.npu_rotary_mul(x, cos, sin, mode)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        if torch.is_grad_enabled():  # A second derivative may follow, and the kernel has none.
            cos, sin = ctx.saved_tensors
            turned = _quarter_turn(grad * sin, ctx.mode == "interleave")
            return grad * cos - turned, None, None, None
        grad = grad.contiguous()
        grads = torch_npu.npu_rotary_mul_backward(grad, grad, *ctx.saved_tensors, ctx.mode)
        return grads[0], None, None, None
