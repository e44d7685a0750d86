"""Keeps a causal layer causal on a static KV cache."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from megatron.core.transformer.dot_product_attention import DotProductAttention


def adjust_key_value(
    original: Callable[..., Any], self: Any, inference_context: Any, *args: Any, **kwargs: Any
) -> Any:
    """Once the cache holds a token, Megatron asks for ``no_mask``: right for one new token only.

    Our causal attention aligns the last query with the last key, so it is right for any number.
    """
    result = original(self, inference_context, *args, **kwargs)
    context = inference_context or kwargs.get("inference_params")
    if (
        context is None
        or not context.is_static_batching()
        or "causal" not in self.attn_mask_type.name
        or not isinstance(self.core_attention, DotProductAttention)
    ):
        return result
    return (*result[:4], self.attn_mask_type, *result[5:])
