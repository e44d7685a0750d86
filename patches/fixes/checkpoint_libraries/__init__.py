"""Older releases' checkpoint code predates the libraries that come with a current torch_npu: up to
0.15 it calls ``numpy.product``, which NumPy 2 dropped, and 0.12 calls a function of torch's writer
without an argument that has since become required.
"""

from npu_adapter.patching import Fix, Patch, Target, around, deferred

_PACKAGE = "megatron.core.dist_checkpointing"

PATCH = Patch(
    "checkpoint_libraries",
    "Lets the checkpoint code of Megatron 0.12 to 0.15 run on NumPy 2 and a current torch.",
    [
        *(
            Target(
                f"{_PACKAGE}.{module}:np", deferred(f"{__name__}.logic:with_product"), until="0.15"
            )
            for module in ("mapping", "validation", "exchange_utils")
        ),
        Target(
            f"{_PACKAGE}.strategies.filesystem_async:_write_item",
            around(f"{__name__}.logic:write_item"),
            until="0.12",
        ),
    ],
    fix=Fix([], None),
)
