"""Older releases' checkpoint code predates the libraries that come with a current torch_npu: up to
0.15 it calls ``numpy.product``, which NumPy 2 dropped, and 0.12 calls a function of torch's writer
without an argument that has since become required.
"""

from typing import Any

from npu_adapter.mcore.compat import takes
from npu_adapter.patching import Fix, Original, Overlay, Patch, Target, around, deferred

_PACKAGE = "megatron.core.dist_checkpointing"

PATCH = Patch(
    "checkpoint_libraries",
    "Lets the checkpoint code of Megatron 0.12 to 0.15 run on NumPy 2 and a current torch.",
    [
        *(
            Target(f"{_PACKAGE}.{module}:np", deferred(f"{__name__}:with_product"), until="0.15")
            for module in ("mapping", "validation", "exchange_utils")
        ),
        Target(
            f"{_PACKAGE}.strategies.filesystem_async:_write_item",
            around(f"{__name__}:write_item"),
            until="0.12",
        ),
    ],
    fix=Fix([], None),
)


def with_product(numpy: Any) -> Overlay:
    return Overlay(numpy, product=numpy.prod)


def write_item(original: Original, *args: Any, **kwargs: Any) -> Any:
    if takes(original, "serialization_format"):
        from torch.distributed.checkpoint.filesystem import SerializationFormat

        kwargs.setdefault("serialization_format", SerializationFormat.TORCH_SAVE)
    return original(*args, **kwargs)
