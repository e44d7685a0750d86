"""SwiGLU: silu of the last dimension's first half, times its second half."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import torch
import torch_npu
from torch import Tensor
from torch.nn import functional

from npu_adapter.ops.derivatives import differentiable_gradients
from npu_adapter.ops.fallback import kernel_takes
from npu_adapter.ops.guard import Guarded, rounded, rowwise, samples
from npu_adapter.ops.guard.limits import Comparison, Sum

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


def _kernel_scale_backward(grad: Tensor, y: Tensor, weights: Tensor) -> tuple[Tensor, Tensor]:
    """Both gradients of ``y * weights`` in one pass: each row is a token with a single expert."""
    in_order = torch.arange(len(y), dtype=torch.int32, device=y.device)
    return torch.ops.npu.npu_moe_token_unpermute_grad(y, grad, in_order, weights.contiguous())


def _plain_scale_backward(grad: Tensor, y: Tensor, weights: Tensor) -> tuple[Tensor, Tensor]:
    for_weights = (y.float() * grad).sum(-1, keepdim=True).to(weights.dtype)
    return (grad * weights).to(grad.dtype), for_weights


def _compare_scale_backward(results: tuple[Tensor, ...], *args: Tensor) -> Iterator[Comparison]:
    grad, y, weights = (samples.rows(x).float() for x in args)
    yield Comparison("the rows' gradient", samples.rows(results[0]), grad * weights)
    total = Sum(args[0].dtype)
    total.add_terms((y * grad).mT)
    yield Comparison("the weights' gradient", samples.rows(results[1]), total.value, total.slack())


_scale_backward = Guarded(
    "npu_moe_token_unpermute_grad",
    "swiglu",
    _kernel_scale_backward,
    _plain_scale_backward,
    lambda grad, y, weights: (y.dtype, y.shape[1], rounded(len(y)), weights.dtype),
    _compare_scale_backward,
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
    if not x.numel() or not kernel_takes("npu_swiglu", x):
        return _plain(x, weights)
    rows = x.contiguous().view(-1, x.shape[-1])
    if weights is not None:
        weights = weights.reshape(len(rows), 1)
        if weights.dtype != x.dtype:
            weights = weights.float()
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
        if weights is None:
            return y
        # CANN would widen all that wider weights multiply.
        return y.mul_(weights.bfloat16() if y.dtype == torch.bfloat16 else weights)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        x, weights = ctx.saved_tensors
        if torch.is_grad_enabled():  # A second derivative may follow, and the kernel has none.
            return differentiable_gradients(_plain, (x, weights), grad)
        weights_grad = None
        if ctx.needs_input_grad[1]:
            grad, weights_grad = _scale_backward(grad.contiguous(), _forward(x), weights)
        elif weights is not None:
            grad = torch.mul(grad, weights, out=x.new_empty(grad.shape))
        return _backward(grad.contiguous(), x), weights_grad
