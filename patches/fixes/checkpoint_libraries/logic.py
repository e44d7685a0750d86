"""Today's NumPy and torch, as the checkpoint code of older releases expects them."""

from __future__ import annotations

from typing import Any

from npu_adapter.mcore.compat import takes
from npu_adapter.patching import Original, Overlay


def with_product(numpy: Any) -> Overlay:
    return Overlay(numpy, product=numpy.prod)


def write_item(original: Original, *args: Any, **kwargs: Any) -> Any:
    if takes(original, "serialization_format"):
        from torch.distributed.checkpoint.filesystem import SerializationFormat

        kwargs.setdefault("serialization_format", SerializationFormat.TORCH_SAVE)
    return original(*args, **kwargs)
