"""What one rank finds in the files, all ranks act on."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, TypeVar

import torch.distributed as dist

from npu_adapter.errors import CheckpointError

T = TypeVar("T")


@contextmanager
def failing_together(group: Any = None) -> Iterator[None]:
    """A collective. If the block raises on any rank, it raises on all."""
    try:
        yield
    except BaseException as error:
        gather(_describe(error), group)
        raise
    if fault := next(filter(None, gather(None, group)), None):
        raise CheckpointError(fault)


def on_first_rank(action: Callable[[], T]) -> T:
    """A collective. Every rank gets the result, or raises."""
    if not dist.is_initialized():
        return action()
    outcome: list[Any] = [None, None]
    if dist.get_rank() == 0:
        try:
            outcome[0] = action()
        except Exception as error:
            outcome[1] = _describe(error)
    if dist.get_world_size() > 1:
        dist.broadcast_object_list(outcome, 0)
    if outcome[1]:
        raise CheckpointError(outcome[1])
    return outcome[0]


def _describe(error: BaseException) -> str:
    if isinstance(error, CheckpointError) or not dist.is_initialized():
        return str(error) or repr(error)
    return f"Rank {dist.get_rank()} failed with {type(error).__name__}: {error}"


def gather(value: T, group: Any = None) -> list[T]:
    values = [value] * (dist.get_world_size(group) if dist.is_initialized() else 1)
    if len(values) > 1:
        dist.all_gather_object(values, value, group)
    return values
