"""Megatron's paths that fail only because TransformerEngine is absent."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from npu_adapter.mcore.options.host_te import has_transformer_engine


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
