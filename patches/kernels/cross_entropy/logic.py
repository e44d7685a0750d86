"""Megatron's two vocabulary-parallel losses, in blocks of rows."""

from __future__ import annotations

from typing import Any

from megatron.core import parallel_state

from npu_adapter.ops.cross_entropy import cross_entropy
from npu_adapter.ops.fallback import why_not_kernel_input
from npu_adapter.ops.masked_writes import MaskedFills
from npu_adapter.patching import Original, bind


def in_blocks(original: Original, *args: Any, **kwargs: Any) -> Any:
    options = dict(bind(original, args, kwargs).arguments)
    logits, target = options.pop("vocab_parallel_logits"), options.pop("target")
    group = options.pop("tp_group", None)
    # The options left, such as label_smoothing, are off by default and ask for another sum.
    if why_not_kernel_input(logits) or not logits.numel() or any(options.values()):
        with MaskedFills():
            return original(*args, **kwargs)
    if group is None:
        group = parallel_state.get_tensor_model_parallel_group()
    return cross_entropy(logits, target, group)
