"""References for the grouped matmuls, and for the matmuls that hold a collective."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from itertools import accumulate
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from npu_adapter.ops import guard
from npu_adapter.ops.group_ends import upload
from npu_adapter.ops.guard.limits import ACCUMULATION, Comparison, Sum, tolerance
from npu_adapter.ops.guard.samples import notable, parts, take


def _product(rows: Tensor, b: Tensor) -> Sum:
    """Sampled `rows` times the sampled columns of `b`. With no inner dimension, zeros."""
    total = Sum(rows.dtype)
    for part in parts(len(b), max(len(rows), 32)) or [slice(0, 0)]:
        total.add_product(rows[:, part], take(b[part], 1))
    return total


def _corners(matrix: Tensor) -> Tensor:
    return take(take(matrix, 0), 1)


def _groups(counts: Sequence[int]) -> Iterator[tuple[int, slice]]:
    """The groups to check and their rows. The first and the last idle one are among them."""
    starts = [0, *accumulate(counts)]
    idle = [index for index, count in enumerate(counts) if not count]
    for index in sorted({*notable(counts), *idle[:1], *idle[-1:]}):
        yield index, slice(starts[index], starts[index + 1])


def by_rows(
    result: Tensor, x: Tensor, weights: Sequence[Tensor] | Tensor, counts: Sequence[int]
) -> Iterator[Comparison]:
    for index, rows in _groups(counts):
        if counts[index]:
            total = _product(take(x[rows], 0), weights[index])
            yield Comparison("the result", _corners(result[rows]), total.value, total.slack())


def by_inner(result: Tensor, x: Tensor, y: Tensor, counts: Sequence[int]) -> Iterator[Comparison]:
    for index, inner in _groups(counts):
        total = _product(take(x[:, inner], 0), y[inner])
        yield Comparison("the result", _corners(result[index]), total.value, total.slack())


def before_adding(total: Tensor, grad: Tensor, x: Tensor, _: Tensor, counts: Any) -> guard.Before:
    samples = [_corners(total[index]).clone() for index, _ in _groups(counts)]
    if total.nbytes <= guard.LARGEST_COPY:
        return guard.Before(samples, guard.restorer([total]))
    # A step's first micro-batch adds to zeros, and those need no copy.
    low, high = torch.aminmax(total)

    def undo() -> bool:
        if was_zero := low.item() == high.item() == 0:
            total.zero_()
        return was_zero

    return guard.Before(samples, undo)


def added(
    before: list[Tensor], total: Tensor, grad: Tensor, x: Tensor, _: Tensor, counts: Any
) -> Iterator[Comparison]:
    for old, (index, rows) in zip(before, _groups(counts), strict=True):
        product = _product(take(grad[rows], 1).mT, x[rows])
        slack = product.slack() + old.abs() * ACCUMULATION
        yield Comparison("the addend", _corners(total[index]) - old, product.value, slack)


def adding_rehearsal(total: Tensor, grad: Tensor, *_: Any) -> tuple[Any, ...]:
    """A job's first total holds zeros, and would hide a kernel that overwrites it."""
    numbers = torch.arange(3 * 32 * 32, dtype=torch.float32, device=total.device).sin()
    left, right = numbers.to(grad.dtype).view(3, 32, 32)[:2]
    return numbers.view(3, 32, 32) * 4, left, right, upload([16, 16, 32], total.device), (16, 0, 16)


def gathered(results: Any, x: Tensor, w: Tensor, group: Any, keep: bool) -> Iterator[Comparison]:
    own = take(x, 0).contiguous()
    rows = own.new_empty(group.size() * len(own), own.shape[1])
    dist.all_gather_into_tensor(rows, own, group=group)

    def of_each_rank(matrix: Tensor) -> Tensor:
        return take(matrix.unflatten(0, (group.size(), -1)), 1).flatten(0, 1)

    total = _product(rows, w)
    yield Comparison("the product", take(of_each_rank(results[0]), 1), total.value, total.slack())
    if keep:
        yield Comparison("the gathered input", take(of_each_rank(results[1]), 1), take(rows, 1))


def scattered(result: Tensor, x: Tensor, w: Tensor, group: Any) -> Iterator[Comparison]:
    total = _product(take(x.unflatten(0, (group.size(), -1)), 1).flatten(0, 1), w)
    # The ranks' products are rounded before they travel, and again as they are added.
    slack = (total.slack() + total.value.abs() * tolerance(x.dtype)) / 2
    sums = torch.stack([total.value, slack])
    dist.all_reduce(sums, group=group)
    wanted, slack = sums.unflatten(1, (group.size(), -1))[:, group.rank()]
    yield Comparison("the result", _corners(result), wanted, slack)
