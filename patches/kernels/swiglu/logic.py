"""Megatron's SwiGLU entry points, and the MLPs that choose them."""

from __future__ import annotations

from typing import Any

from torch import Tensor
from torch.nn import functional

from npu_adapter.ops.fallback import falls_back
from npu_adapter.ops.swiglu import swiglu
from npu_adapter.patching import Original, Overlay, swapped

_VARIANT_SETTINGS = (
    "activation_func_clamp_value",
    "activation_func_tanh_clamp_scale",
    "activation_func_fp8_input_store",
    "glu_linear_offset",
)


def bias_swiglu_impl(
    original: Original, input: Tensor, bias: Tensor | None, *args: Any, **kwargs: Any
) -> Tensor:
    if _is_variant(*args, *kwargs.values()):
        return original(input, bias, *args, **kwargs)
    return swiglu(input, bias)


def weighted_bias_swiglu_impl(
    original: Original,
    input: Tensor,
    bias: Tensor | None,
    weights: Tensor,
    *args: Any,
    **kwargs: Any,
) -> Tensor:
    if _is_variant(*args, *kwargs.values()):
        return original(input, bias, weights, *args, **kwargs)
    return swiglu(input, bias, weights)


def with_fusion(original: Original, self: Any, *args: Any, **kwargs: Any) -> Any:
    """Send an MLP down its fused branch. The config, which other modules share, is left alone."""
    config = self.config
    if (
        config.bias_activation_fusion
        or not config.gated_linear_unit
        or self.activation_func is not functional.silu
        or _is_variant(*(getattr(config, name, None) for name in _VARIANT_SETTINGS))
    ):
        return original(self, *args, **kwargs)
    with swapped(self, config=Overlay(config, bias_activation_fusion=True)):
        return original(self, *args, **kwargs)


def init_legacy_experts(original: Original, self: Any, *args: Any, **kwargs: Any) -> None:
    """``GroupedMLP`` has no fused branch, only a function that it builds for itself."""
    original(self, *args, **kwargs)
    if self.config.gated_linear_unit and self.config.activation_func is functional.silu:
        self.activation_func_with_probs = lambda x, probs: swiglu(x, weights=probs)


def _is_variant(*settings: Any) -> bool:
    reason = "the activation is clamped, shifted, offloaded or stored in FP8"
    return falls_back("npu_swiglu", reason if any(settings) else None)
