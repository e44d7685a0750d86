"""Gathers and reduce-scatters along one axis of the grid, and over any dimension."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from npu_adapter.mcore.tp_2d.grid import Axis, Grid
from npu_adapter.parallel import collectives
from npu_adapter.parallel.collectives import Pending


def start_gather(part: Tensor, axis: Axis, dim: int) -> Pending:
    # An axis of one rank needs no group, and asking for one would create it.
    return (lambda: part) if axis.size == 1 else collectives.start_gather(part, axis.group, dim)


def start_reduce_scatter(whole: Tensor, axis: Axis, dim: int) -> Pending:
    if axis.size == 1:
        return lambda: whole
    return collectives.start_reduce_scatter(whole, axis.group, dim)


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
