"""Megatron's SwiGLU entry points, and the MLPs that choose them."""

from __future__ import annotations

from typing import Any

from torch import Tensor
from torch.nn import functional

from npu_adapter.ops.fallback import falls_back
from npu_adapter.ops.quick_geglu import quick_geglu
from npu_adapter.ops.swiglu import swiglu
from npu_adapter.patching import Original, Overlay, swapped

_VARIANT_SETTINGS = ("activation_func_tanh_clamp_scale", "activation_func_fp8_input_store")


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


def weighted_bias_quick_geglu_impl(
    original: Original,
    input: Tensor,
    bias: Tensor | None,
    weights: Tensor,
    fp8_input_store: bool = False,
    linear_offset: float = 0.0,
    clamp_value: float | None = None,
) -> Tensor:
    # Megatron adds a bias after the clamp. The patch clamp_after_bias hands over none.
    if _is_variant(fp8_input_store, bias is not None):
        return original(input, bias, weights, fp8_input_store, linear_offset, clamp_value)
    return quick_geglu(input, weights, linear_offset, clamp_value)


def with_fusion(original: Original, self: Any, *args: Any, **kwargs: Any) -> Any:
    """Send an MLP down its fused branch. The config, which other modules share, is left alone."""
    config = self.config
    if config.bias_activation_fusion or not config.gated_linear_unit or not _can_fuse(self):
        return original(self, *args, **kwargs)
    with swapped(self, config=Overlay(config, bias_activation_fusion=True)):
        return original(self, *args, **kwargs)


def _can_fuse(mlp: Any) -> bool:
    if mlp.activation_func is functional.silu:
        settings = (*_VARIANT_SETTINGS, "activation_func_clamp_value", "glu_linear_offset")
        return not _is_variant(*(getattr(mlp.config, name, None) for name in settings))
    if getattr(mlp.activation_func, "__name__", None) != "quick_gelu":
        return False
    if not hasattr(mlp, "num_local_experts"):
        return not falls_back("npu_swiglu", "Megatron runs this quick GEGLU step by step")
    return not _is_variant(*(getattr(mlp.config, name, None) for name in _VARIANT_SETTINGS))


def init_legacy_experts(original: Original, self: Any, *args: Any, **kwargs: Any) -> None:
    """``GroupedMLP`` has no fused branch, only a function that it builds for itself."""
    original(self, *args, **kwargs)
    if self.config.gated_linear_unit and self.config.activation_func is functional.silu:
        self.activation_func_with_probs = lambda x, probs: swiglu(x, weights=probs)


def _is_variant(*settings: Any) -> bool:
    reason = "the activation is clamped, shifted, offloaded or stored in FP8"
    return falls_back("npu_swiglu", reason if any(settings) else None)
