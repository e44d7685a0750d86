"""The norms, and the choice between them."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor, nn

from npu_adapter.errors import UnsupportedError
from npu_adapter.mcore.layers.parameter_marks import mark_sharded
from npu_adapter.mcore.te.initialization import KeepsMarks, remember_marks, restore_marks
from npu_adapter.mcore.tp_2d.norm import LayerNorm2D, RMSNorm2D
from npu_adapter.ops.norm import layer_norm, rms_norm


def build_norm(config: Any, hidden_size: int, eps: float, **placement: Any) -> nn.Module:
    """Build the norm that a Megatron config asks for. `placement` is `device` and `dtype`."""
    kinds = {"LayerNorm": LayerNorm, "RMSNorm": RMSNorm}
    if config.normalization not in kinds:
        raise UnsupportedError(
            f"config.normalization is {config.normalization!r}. Choose LayerNorm or RMSNorm."
        )
    if getattr(config, "tp_2d", False):
        kind = LayerNorm2D if config.normalization == "LayerNorm" else RMSNorm2D
        return kind(config, hidden_size, eps, **placement)
    norm = kinds[config.normalization](
        hidden_size, eps, zero_centered=config.layernorm_zero_centered_gamma, **placement
    )
    norm.fp32_residual = config.fp32_residual_connection
    mark_sharded(norm, {}, config)
    remember_marks(norm)
    return norm


class _Norm(KeepsMarks, nn.Module):
    weight: nn.Parameter
    eps: Any
    returns_residual = False
    #: An fp32 residual stream ends here: the linear that follows takes the weights' dtype.
    fp32_residual = False

    def __init__(self, size: int, eps: float, zero_centered: bool, **placement: Any) -> None:
        self.zero_centered_gamma = zero_centered
        super().__init__(size, eps=eps, **placement)

    def reset_parameters(self) -> None:
        super().reset_parameters()  # type: ignore[misc]
        if self.zero_centered_gamma:
            nn.init.zeros_(self.weight)
        restore_marks(self)


class LayerNorm(_Norm, torch.nn.LayerNorm):
    def forward(self, x: Tensor) -> Tensor:
        normed = layer_norm(x, self.weight, self.bias, self.eps, self.zero_centered_gamma)
        return normed.to(self.weight.dtype) if self.fp32_residual else normed


class RMSNorm(_Norm, torch.nn.RMSNorm):
    def __init__(self, size: int, eps: float, zero_centered: bool, **placement: Any) -> None:
        super().__init__(size, eps, zero_centered, **placement)
        # Megatron's optimizer groups parameters by this mark.
        self.weight.is_rmsnorm_weight = True  # type: ignore[attr-defined]

    def forward(self, x: Tensor) -> Tensor:
        normed = rms_norm(x, self.weight, self.eps, self.zero_centered_gamma)
        return normed.to(self.weight.dtype) if self.fp32_residual else normed
