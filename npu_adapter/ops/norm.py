"""RMSNorm and LayerNorm over the last dimension. The result has the input's dtype."""

from __future__ import annotations

import torch
import torch_npu
from torch import Tensor
from torch.nn import functional

from npu_adapter.ops.fallback import falls_back, why_not_kernel_input


def rms_norm(x: Tensor, weight: Tensor, eps: float, zero_centered: bool = False) -> Tensor:
    gamma = _gamma(weight, zero_centered)
    if falls_back("npu_rms_norm", why_not_kernel_input(x)):
        wide = torch.promote_types(x.dtype, torch.float32)
        return functional.rms_norm(x.to(wide), gamma.shape, gamma.to(wide), eps).to(x.dtype)
    if gamma.dtype != x.dtype:
        gamma = gamma.float()
    if 2 <= x.dim() <= 8:
        return torch_npu.npu_rms_norm(x, gamma, eps)[0]
    return torch_npu.npu_rms_norm(x.reshape(-1, x.shape[-1]), gamma, eps)[0].view(x.shape)


def layer_norm(
    x: Tensor, weight: Tensor, bias: Tensor, eps: float, zero_centered: bool = False
) -> Tensor:
    gamma = _gamma(weight, zero_centered)
    if x.dtype == gamma.dtype == bias.dtype:
        return functional.layer_norm(x, gamma.shape, gamma, bias, eps)
    # Mixed dtypes are not verified for the NPU's kernel.
    wide = torch.promote_types(x.dtype, torch.float32)
    return functional.layer_norm(x.to(wide), gamma.shape, gamma.to(wide), bias.to(wide), eps).to(
        x.dtype
    )


def _gamma(weight: Tensor, zero_centered: bool) -> Tensor:
    # Adding 1 in half precision would round away the small values that zero-centring keeps.
    return (
        weight.to(torch.promote_types(weight.dtype, torch.float32)) + 1 if zero_centered else weight
    )
