"""Older releases' checkpoint code predates the libraries that come with a current torch_npu: up to
0.15 it calls ``numpy.product``, which NumPy 2 dropped, and 0.12 calls a function of torch's writer
without an argument that has since become required.

Retire it with Megatron 0.15.
"""

import functools
import inspect
from typing import Any

from npu_adapter.patch import Patch, Target

_PACKAGE = "megatron.core.dist_checkpointing"


class _WithProduct:
    """NumPy as one module of Megatron sees it. NumPy itself is left alone."""

    def __init__(self, numpy: Any) -> None:
        self._numpy = numpy

    def __getattr__(self, name: str) -> Any:
        return getattr(self._numpy, "prod" if name == "product" else name)


def _in_torchs_format(original: Any) -> Any:
    if "serialization_format" not in inspect.signature(original).parameters:
        return original
    from torch.distributed.checkpoint.filesystem import SerializationFormat

    return functools.partial(original, serialization_format=SerializationFormat.TORCH_SAVE)


PATCH = Patch(
    "checkpoint_libraries",
    "Lets the checkpoint code of Megatron 0.12 to 0.15 run on NumPy 2 and a current torch.",
    [
        *(
            Target(f"{_PACKAGE}.{module}:np", _WithProduct, until="0.15")
            for module in ("mapping", "validation", "exchange_utils")
        ),
        Target(
            f"{_PACKAGE}.strategies.filesystem_async:_write_item", _in_torchs_format, until="0.12"
        ),
    ],
)
