"""Gathers and reduce-scatters over any dimension, which run while the caller computes."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch.distributed as dist
from torch import Tensor

#: Waits for a collective and returns its result, which cannot be reached any other way.
Pending = Callable[[], Tensor]


def start_gather(part: Tensor, group: dist.ProcessGroup, dim: int) -> Pending:
    """Concatenate the members' tensors along `dim`."""
    if group.size() == 1:
        return lambda: part
    dim %= part.dim()
    parts = part.new_empty(group.size(), *part.shape)
    work: Any = dist.all_gather_into_tensor(
        parts.flatten(0, 1), part.contiguous(), group=group, async_op=True
    )

    def result() -> Tensor:
        work.wait()
        return parts.movedim(0, dim).flatten(dim, dim + 1)

    return result


def start_reduce_scatter(whole: Tensor, group: dist.ProcessGroup, dim: int) -> Pending:
    """Sum the members' tensors, and give each its slice of `dim`."""
    if group.size() == 1:
        return lambda: whole
    dim %= whole.dim()
    parts = whole.unflatten(dim, (group.size(), -1)).movedim(dim, 0).contiguous()
    part = parts.new_empty(parts.shape[1:])
    work: Any = dist.reduce_scatter_tensor(part, parts.flatten(0, 1), group=group, async_op=True)

    def result() -> Tensor:
        work.wait()
        return part

    return result
