"""Megatron's paths that fail only because TransformerEngine is absent."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from npu_adapter.mcore.te.installed import has_transformer_engine
from npu_adapter.mcore.te.placement import placement
from npu_adapter.patching import Original


def is_te_min_version(
    original: Callable[..., bool], version: str, check_equality: bool = True
) -> bool:
    return has_transformer_engine() and original(version, check_equality)


def with_a_device(original: Callable[[Any], dict[str, Any]], config: Any) -> dict[str, Any]:
    """Only a recent TransformerEngine is told the device. Others build their layers by it too."""
    return {"device": placement(config)["device"], **original(config)}


def checkpoint_without_fp8(
    original: Callable[..., None], self: Any, *args: Any, **kwargs: Any
) -> None:
    original(self, *args, **kwargs)
    self.fp8 = self.fp8 and has_transformer_engine()


def quantize_if_any(
    original: Callable[..., None], model_params: Any, *args: Any, **kwargs: Any
) -> None:
    if len(model_params):
        original(model_params, *args, **kwargs)


def bound_or_none(value: Any) -> Any:
    return value


def linear_in_output_dtype(
    original: Original, input: Any, weight: Any, bias: Any, output_dtype: Any
) -> Any:
    """Widened operands give the product that a matmul with a wider result would."""
    if output_dtype not in (None, input.dtype) and not has_transformer_engine():
        input, weight = input.to(output_dtype), weight.to(output_dtype)
        bias = None if bias is None else bias.to(output_dtype)
    return original(input, weight, bias, output_dtype)
