"""RMSNorm and LayerNorm over the last dimension. The result has the input's dtype."""

from __future__ import annotations

import functools
from collections.abc import Hashable
from typing import Any

import torch
import torch_npu
from torch import Tensor
from torch.nn import functional

from npu_adapter.ops.derivatives import differentiable_gradients
from npu_adapter.ops.fallback import kernel_takes
from npu_adapter.ops.guard import Guarded, rounded, rowwise


def rms_norm(x: Tensor, weight: Tensor, eps: float, zero_centered: bool = False) -> Tensor:
    gamma = _plus_one(weight) if zero_centered else weight
    if not kernel_takes("npu_rms_norm", x):
        return _plain_rms_norm(x, gamma, eps)
    if gamma.dtype != x.dtype:
        gamma = gamma.float()
    if 2 <= x.dim() <= 8:
        return _RMSNorm.apply(x, gamma, eps)
    return _RMSNorm.apply(x.reshape(-1, x.shape[-1]), gamma, eps).view(x.shape)


def _plain_rms_norm(x: Tensor, gamma: Tensor, eps: float) -> Tensor:
    wide = torch.promote_types(x.dtype, torch.float32)
    return functional.rms_norm(x.to(wide), gamma.shape, gamma.to(wide), eps).to(x.dtype)


def _plain_forward(x: Tensor, gamma: Tensor, eps: float) -> tuple[Tensor, Tensor]:
    y, rstd = rowwise.rms_norm(x, gamma, eps)
    return y.to(x.dtype), rstd


def _plain_backward(grad: Tensor, x: Tensor, gamma: Tensor, rstd: Tensor) -> tuple[Tensor, Tensor]:
    for_x = rowwise.rms_norm_input_grad(grad, x, gamma, rstd)[0].to(x.dtype)
    return for_x, (x * rstd * grad).flatten(0, -2).sum(0)


def _kind(*args: Any) -> Hashable:
    """Of both kernels, whose arguments end with the input, gamma and one more."""
    x, gamma, _ = args[-3:]
    return x.dtype, x.shape[-1], rounded(x.shape[:-1].numel()), x.is_contiguous(), gamma.dtype


_forward = Guarded(
    "npu_rms_norm",
    "norm",
    lambda x, gamma, eps: torch_npu.npu_rms_norm(x, gamma, eps),
    _plain_forward,
    _kind,
    rowwise.compare_rms_norm,
)
_backward = Guarded(
    "npu_rms_norm_backward",
    "norm",
    lambda *args: torch.ops.npu.npu_rms_norm_backward(*args),
    _plain_backward,
    _kind,
    rowwise.compare_rms_norm_backward,
)


class _RMSNorm(torch.autograd.Function):
    """torch_npu's own formula leaves a term out of second derivatives, and only warns."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, gamma: Tensor, eps: float) -> Tensor:
        y, rstd = _forward(x, gamma, eps)
        ctx.save_for_backward(x, gamma, rstd)
        ctx.eps = eps
        return y

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        x, gamma, rstd = ctx.saved_tensors
        if torch.is_grad_enabled():
            plain = functools.partial(_plain_rms_norm, eps=ctx.eps)
            return *differentiable_gradients(plain, (x, gamma), grad), None
        return *_backward(grad, x, gamma, rstd), None


def layer_norm(
    x: Tensor, weight: Tensor, bias: Tensor, eps: float, zero_centered: bool = False
) -> Tensor:
    gamma = _plus_one(weight) if zero_centered else weight
    if x.dtype == gamma.dtype == bias.dtype:
        return functional.layer_norm(x, gamma.shape, gamma, bias, eps)
    # Mixed dtypes are not verified for the NPU's kernel.
    wide = torch.promote_types(x.dtype, torch.float32)
    return functional.layer_norm(x.to(wide), gamma.shape, gamma.to(wide), bias.to(wide), eps).to(
        x.dtype
    )


def _plus_one(weight: Tensor) -> Tensor:
    # Adding 1 in half precision would round away the small values that zero-centring keeps.
    return weight.to(torch.promote_types(weight.dtype, torch.float32)) + 1
