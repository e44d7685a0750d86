"""Mamba-2's RMSNorm, which normalises groups of channels and can apply the gate."""

from __future__ import annotations

import torch
from torch import Tensor, nn
from torch.nn import functional

from npu_adapter.ops.norm import rms_norm
from npu_adapter.ops.ssm.chunks import recomputed, widened


class GatedRMSNorm(nn.Module):
    """Has the arguments and the one parameter of mamba-ssm's ``layernorm_gated.RMSNorm``."""

    def __init__(
        self,
        hidden_size: int,
        eps: float = 1e-5,
        group_size: int | None = None,
        norm_before_gate: bool = True,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        self.eps, self.norm_before_gate = eps, norm_before_gate
        self.group_size = group_size or hidden_size
        self.weight = nn.Parameter(torch.ones(hidden_size, device=device, dtype=dtype))
        self.register_parameter("bias", None)

    def reset_parameters(self) -> None:
        nn.init.ones_(self.weight)

    def forward(self, x: Tensor, z: Tensor | None = None) -> Tensor:
        return recomputed(self._normalize, x, z, self.weight)

    def _normalize(self, x: Tensor, z: Tensor | None, weight: Tensor) -> Tensor:
        y = widened(x)
        if z is not None and not self.norm_before_gate:
            y = y * functional.silu(widened(z))
        groups = y.reshape(-1, self.group_size)
        y = rms_norm(groups, y.new_ones(self.group_size), self.eps).view(y.shape) * weight
        if z is not None and self.norm_before_gate:
            y = y * functional.silu(widened(z))
        return y.to(x.dtype)
