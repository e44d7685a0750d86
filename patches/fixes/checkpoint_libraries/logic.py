"""Today's NumPy and torch, as the checkpoint code of older releases expects them."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from npu_adapter.patching.in_call import signature_of


class NumPyWithProduct:
    """NumPy as one module of Megatron sees it. NumPy itself is left alone."""

    def __init__(self, numpy: Any) -> None:
        self._numpy = numpy

    def __getattr__(self, name: str) -> Any:
        return getattr(self._numpy, "prod" if name == "product" else name)


def write_item(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    if "serialization_format" in signature_of(original).parameters:
        from torch.distributed.checkpoint.filesystem import SerializationFormat

        kwargs.setdefault("serialization_format", SerializationFormat.TORCH_SAVE)
    return original(*args, **kwargs)
