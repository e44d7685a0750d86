"""Gathers and reduce-scatters along one axis of the grid, and over any dimension."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from npu_adapter.mcore.tp_2d.grid import Axis, Grid

#: Waits for a collective and returns its result, which cannot be reached any other way.
Pending = Callable[[], Tensor]


def start_gather(part: Tensor, axis: Axis, dim: int) -> Pending:
    """Concatenate the members' tensors along `dim`."""
    if axis.size == 1:
        return lambda: part
    dim %= part.dim()
    parts = part.new_empty(axis.size, *part.shape)
    work: Any = dist.all_gather_into_tensor(
        parts.flatten(0, 1), part.contiguous(), group=axis.group, async_op=True
    )

    def result() -> Tensor:
        work.wait()
        return parts.movedim(0, dim).flatten(dim, dim + 1)

    return result


def start_reduce_scatter(whole: Tensor, axis: Axis, dim: int) -> Pending:
    """Sum the members' tensors, and give each its slice of `dim`."""
    if axis.size == 1:
        return lambda: whole
    dim %= whole.dim()
    parts = whole.unflatten(dim, (axis.size, -1)).movedim(dim, 0).contiguous()
    part = parts.new_empty(parts.shape[1:])
    work: Any = dist.reduce_scatter_tensor(
        part, parts.flatten(0, 1), group=axis.group, async_op=True
    )

    def result() -> Tensor:
        work.wait()
        return part

    return result


def reduce_scatter(whole: Tensor, axis: Axis, dim: int) -> Tensor:
    if axis.size == 1:
        return whole
    return _Exchange.apply(
        whole,
        lambda tensor: start_reduce_scatter(tensor, axis, dim)(),
        lambda gradient: start_gather(gradient, axis, dim)(),
    )


def split_over_grid(whole: Tensor, grid: Grid) -> Tensor:
    """Take this rank's `[s/X, b, H/Y]` of an `[s, b, H]` that all ranks hold."""
    return _Exchange.apply(whole, lambda t: _own_tile(t, grid), lambda t: _all_tiles(t, grid))


def gather_from_grid(tile: Tensor, grid: Grid) -> Tensor:
    """Undo `split_over_grid`. The result's gradient must be the same on all ranks."""
    return _Exchange.apply(tile, lambda t: _all_tiles(t, grid), lambda t: _own_tile(t, grid))


def _own_tile(whole: Tensor, grid: Grid) -> Tensor:
    tile = whole.chunk(grid.x.size)[grid.x.index].chunk(grid.y.size, -1)[grid.y.index]
    # A copy, so that the whole can be freed.
    return tile.clone(memory_format=torch.contiguous_format)


def _all_tiles(tile: Tensor, grid: Grid) -> Tensor:
    columns = start_gather(tile, grid.whole, 0)().unflatten(0, (grid.y.size, -1))
    return torch.cat(columns.unbind(), -1)


class _Exchange(torch.autograd.Function):
    """A linear map between ranks, given with its transpose."""

    @staticmethod
    def forward(ctx: Any, tensor: Tensor, there: Any, back: Any) -> Tensor:
        ctx.there, ctx.back = there, back
        return there(tensor)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        return _Exchange.apply(gradient, ctx.back, ctx.there), None, None
