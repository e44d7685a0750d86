"""Megatron sums a contiguous copy of a strided tensor, and returns what it was given."""

import functools
from typing import Any

from npu_adapter.patching import Fix, Original, Patch, Target, deferred

_MAPPINGS = "megatron.core.tensor_parallel.mappings"

PATCH = Patch(
    "strided_all_reduce",
    "Sums a non-contiguous tensor over the tensor-parallel ranks.",
    [Target(f"{_MAPPINGS}:_reduce(input_, ...)", deferred(f"{__name__}:dense"), until="0.18")],
    fix=Fix(["#5338"], "A non-contiguous tensor is not summed over the TP ranks."),
)


def dense(original: Original) -> Original:
    @functools.wraps(original)
    def reduce(input_: Any, *args: Any, **kwargs: Any) -> Any:
        return original(input_.contiguous(), *args, **kwargs)

    return reduce
