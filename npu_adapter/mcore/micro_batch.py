"""Where a micro-batch begins and ends in Megatron, for `npu_adapter.ops.memo`."""

from __future__ import annotations

from typing import Any

from npu_adapter.ops import memo
from npu_adapter.patching.in_call import Original


def call_module(original: Original, /, *args: Any, **kwargs: Any) -> Any:
    """The outermost module that is called starts one, be it a whole model or one layer."""
    return original(*args, **kwargs) if memo.current() else call_block(original, *args, **kwargs)


def call_block(original: Original, /, *args: Any, **kwargs: Any) -> Any:
    """A block always does: a model may call it again with the same buffers refilled."""
    with memo.micro_batch():
        return original(*args, **kwargs)


def checkpoint(original: Original, owner: Any, run_function: Any, *args: Any, **kwargs: Any) -> Any:
    """Recomputation sees what the forward pass saw, whatever has run in between."""
    return original(owner, memo.in_this_micro_batch(run_function), *args, **kwargs)
