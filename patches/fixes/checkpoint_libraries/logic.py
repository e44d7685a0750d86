"""Today's NumPy and torch, as the checkpoint code of older releases expects them."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from npu_adapter.patching.in_call import Overlay, signature_of


def with_product(numpy: Any) -> Overlay:
    return Overlay(numpy, product=numpy.prod)


def write_item(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    if "serialization_format" in signature_of(original).parameters:
        from torch.distributed.checkpoint.filesystem import SerializationFormat

        kwargs.setdefault("serialization_format", SerializationFormat.TORCH_SAVE)
    return original(*args, **kwargs)
