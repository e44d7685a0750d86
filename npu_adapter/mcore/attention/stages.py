"""Stops a pipeline that keeps documents apart on some stages, and has no mask on others."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist

from npu_adapter.errors import UnsupportedError
from npu_adapter.mcore.attention.masks import is_more_than_causal
from npu_adapter.ops.attention import Options
from npu_adapter.patching.in_call import holding


@dataclass
class _Chunk:
    """What the causal layers of one chunk of the model met during a step."""

    has_run: bool = False
    was_given: bool = False
    was_limited: bool = False


_running: ContextVar[_Chunk | None] = ContextVar("chunk", default=None)


def note_causal_call(mask: Any, options: Options, group: dist.ProcessGroup | None) -> None:
    if (chunk := _running.get()) is not None:
        chunk.has_run = True
        chunk.was_given |= mask is not None or bool(options.packing or options.documents)
        chunk.was_limited = chunk.was_limited or is_more_than_causal(options, group)


def run_and_compare(schedule: Callable[..., Any], call: dict[str, Any], group: Any) -> Any:
    """Every stage raises, before the optimizer can use the gradients."""
    chunks: dict[int, _Chunk] = defaultdict(_Chunk)
    step = call["forward_step_func"]

    def forward_step(data_iterator: Any, model: Any, *args: Any, **kwargs: Any) -> Any:
        with holding(_running, chunks[id(model)]):
            return step(data_iterator, model, *args, **kwargs)

    result = schedule(**{**call, "forward_step_func": forward_step})
    limited = sum(chunk.was_limited for chunk in chunks.values())
    bare = sum(chunk.has_run and not chunk.was_given for chunk in chunks.values())
    counts = torch.tensor([limited, bare], dtype=torch.int32, device="npu")
    dist.all_reduce(counts, group=group)
    limited, bare = counts.tolist()
    if limited and bare:
        raise UnsupportedError(
            f"{limited} pipeline stages hide other documents or padding, but {bare} were given no "
            "attention mask and no packed_seq_params, so their tokens see everything before them. "
            "Pass the same mask, or the same packed_seq_params, on every stage."
        )
    return result
