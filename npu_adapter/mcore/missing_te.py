"""Megatron's paths that fail only because TransformerEngine is absent."""

from __future__ import annotations

from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

from npu_adapter.mcore.options.host_te import has_transformer_engine
from npu_adapter.mcore.options.speed_only import replace_speed_only
from npu_adapter.patching.in_call import bind


def is_te_min_version(
    original: Callable[..., bool], version: str, check_equality: bool = True
) -> bool:
    return has_transformer_engine() and original(version, check_equality)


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
    original: Callable[..., Any], input: Any, weight: Any, bias: Any, output_dtype: Any
) -> Any:
    """Widened operands give the product that a matmul with a wider result would."""
    if output_dtype not in (None, input.dtype) and not has_transformer_engine():
        input, weight = input.to(output_dtype), weight.to(output_dtype)
        bias = None if bias is None else bias.to(output_dtype)
    return original(input, weight, bias, output_dtype)


def shard_without_fused_gradients(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """A config does not know that its model will be sharded, and the linears have read it."""
    given = bind(original, args, kwargs).arguments
    fused = given["config"].gradient_accumulation_fusion
    settings = SimpleNamespace(gradient_accumulation_fusion=fused, use_megatron_fsdp=True)
    replace_speed_only(settings)
    if fused and not settings.gradient_accumulation_fusion:
        modules = list(given["module"].modules())
        configs = [module.config for module in modules if hasattr(module, "config")]
        for owner in (given["config"], *modules, *configs):
            if getattr(owner, "gradient_accumulation_fusion", False):
                owner.gradient_accumulation_fusion = False
    return original(*args, **kwargs)
