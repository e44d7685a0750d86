"""Offsets into the optimizer's state once the buckets' padding is left out."""

from __future__ import annotations

import contextlib
import itertools
from collections.abc import Callable
from typing import Any

from npu_adapter.patching.in_call import swapped


def with_unpadded_offsets(
    original: Callable[..., Any], self: Any, *args: Any, **kwargs: Any
) -> Any:
    with contextlib.ExitStack() as stack:
        for buffer in self.buffers:
            stack.enter_context(swapped(buffer, param_index_map=_unpadded_offsets(buffer)))
        return original(self, *args, **kwargs)


def _unpadded_offsets(buffer: Any) -> dict[Any, tuple[int, int, int]]:
    paddings = (bucket.grad_data.numel() - bucket.numel_unpadded for bucket in buffer.buckets)
    before = [0, *itertools.accumulate(paddings)]
    return {
        param: (start - before[bucket], end - before[bucket], bucket)
        for param, (start, end, bucket) in buffer.param_index_map.items()
    }
