"""SwiGLU: silu of the last dimension's first half, times its second half."""

from __future__ import annotations

from typing import Any

import torch
import torch_npu
from torch import Tensor
from torch.nn import functional

from npu_adapter.ops.derivatives import differentiable_gradients
from npu_adapter.ops.fallback import falls_back, why_not_kernel_input
from npu_adapter.ops.guard import rowwise

_forward = rowwise.by_rows(
    "npu_swiglu",
    "swiglu",
    lambda x: torch_npu.npu_swiglu(x, -1),
    rowwise.swiglu,
    rowwise.kind_of_rows,
)
_backward = rowwise.by_rows(
    "npu_swiglu_backward",
    "swiglu",
    lambda grad, x: torch_npu.npu_swiglu_backward(grad, x, -1),
    rowwise.swiglu_backward,
    lambda grad, x: rowwise.kind_of_rows(x),
)


def swiglu(x: Tensor, bias: Tensor | None = None, weights: Tensor | None = None) -> Tensor:
    """`bias` is added first, and `weights` (``[..., 1]``) scale the rows of the result.

    The result has the dtype of ``x + bias``.
    """
    if not x.dim() or x.shape[-1] % 2:
        raise ValueError(f"SwiGLU needs an even last dimension, but the input is {list(x.shape)}.")
    if bias is not None:
        x = x + bias
    # An expert that gets no token is routine, and nothing to warn of.
    if not x.numel() or falls_back("npu_swiglu", why_not_kernel_input(x)):
        return _plain(x, weights)
    rows = x.contiguous().view(-1, x.shape[-1])
    if weights is not None:
        weights = weights.reshape(len(rows), 1)
        if x.dtype == torch.bfloat16:  # CANN would widen all that wider weights multiply.
            weights = weights.to(x.dtype)
    y = _SwiGLU.apply(rows, weights)
    return y.view(*x.shape[:-1], -1)


def _plain(x: Tensor, weights: Tensor | None) -> Tensor:
    gate, linear = x.tensor_split(2, -1)
    y = functional.silu(gate) * linear
    return y if weights is None else (y * weights).to(x.dtype)


class _SwiGLU(torch.autograd.Function):
    """Keeps only its inputs, and hands the kernel a dense gradient, which autograd may not."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weights: Tensor | None) -> Tensor:
        ctx.save_for_backward(x, weights)
        y = _forward(x)
        return y if weights is None else y.mul_(weights)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        x, weights = ctx.saved_tensors
        if torch.is_grad_enabled():  # A second derivative may follow, and the kernel has none.
            return differentiable_gradients(_plain, (x, weights), grad)
        weights_grad = None
        if ctx.needs_input_grad[1]:
            y = _forward(x)
            # In fp16 the products could overflow under a loss scale.
            y = y.float() if y.dtype == torch.float16 else y
            wider = torch.promote_types(y.dtype, weights.dtype)
            weights_grad = y.mul_(grad).sum(-1, keepdim=True, dtype=wider).to(weights.dtype)
            del y
        if weights is not None:
            grad = torch.mul(grad, weights, out=x.new_empty(grad.shape))
        return _backward(grad.contiguous(), x), weights_grad
