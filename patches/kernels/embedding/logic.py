"""Megatron's embedding, with fills in place of its assignments through masks."""

from __future__ import annotations

from typing import Any

from npu_adapter.ops.masked_writes import MaskedFills
from npu_adapter.patching import Original


def forward(original: Original, self: Any, *args: Any, **kwargs: Any) -> Any:
    if not self.weight.is_npu:
        return original(self, *args, **kwargs)
    with MaskedFills():
        return original(self, *args, **kwargs)
