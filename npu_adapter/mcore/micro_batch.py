"""Where a micro-batch begins and ends in Megatron, for `npu_adapter.ops.memo`."""

from __future__ import annotations

import functools
from typing import Any

from npu_adapter.mcore.fp8 import scope as fp8
from npu_adapter.ops import memo
from npu_adapter.patching.in_call import Original


def starting_outermost(original: Original) -> Original:
    """The outermost module that is called starts one, be it a whole model or one layer."""

    @functools.wraps(original)
    def call_module(*args: Any, **kwargs: Any) -> Any:
        if memo.current():
            return original(*args, **kwargs)
        return call_block(original, *args, **kwargs)

    return call_module


def call_block(original: Original, /, *args: Any, **kwargs: Any) -> Any:
    """A block always does: a model may call it again with the same buffers refilled."""
    with memo.micro_batch():
        return original(*args, **kwargs)


def checkpoint(original: Original, owner: Any, run_function: Any, *args: Any, **kwargs: Any) -> Any:
    """Recomputation sees what the forward pass saw, whatever has run in between."""
    if fp8.now.outermost:
        run_function = fp8.recomputable(run_function)
    return original(owner, memo.in_this_micro_batch(run_function), *args, **kwargs)
