"""Megatron's embedding, with fills in place of its assignments through masks."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from npu_adapter.ops.masked_writes import MaskedFills


def forward(original: Callable[..., Any], self: Any, *args: Any, **kwargs: Any) -> Any:
    if not self.weight.is_npu:
        return original(self, *args, **kwargs)
    with MaskedFills():
        return original(self, *args, **kwargs)
