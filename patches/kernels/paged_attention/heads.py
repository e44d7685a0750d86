"""The one use of einops after attention over a cache."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from torch import Tensor


def rearrange_or_ours(einops_rearrange: Any) -> Callable[..., Tensor]:
    """Megatron does not require einops, and yet calls it there."""
    return einops_rearrange or _merge_heads


def _merge_heads(output: Tensor, pattern: str) -> Tensor:
    if pattern != "s b h d -> s b (h d)":
        raise ModuleNotFoundError(f"Megatron needs einops for {pattern!r}: pip install einops")
    return output.flatten(2)
