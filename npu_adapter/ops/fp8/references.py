"""What the guard compares FP8's kernels with: whole blocks, and sampled rows of a product."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from npu_adapter.ops import guard
from npu_adapter.ops.fp8 import plain
from npu_adapter.ops.fp8.plain import BLOCK, PAIR, Counts, Operand
from npu_adapter.ops.guard.limits import ACCUMULATION, Comparison, Sum
from npu_adapter.ops.guard.samples import notable, parts, take


def _sampled(data: Tensor, dim: int) -> Tensor:
    return take(data.view(torch.uint8), dim).view(data.dtype)


def _same(name: str, found: Any, wanted: Any) -> Iterator[Comparison]:
    """A step of FP8 is far above the tolerance of float32, so the values must be equal."""
    yield Comparison(f"the {name} values", found[0].float(), wanted[0].float())
    yield Comparison(f"the {name} scales", found[1], wanted[1])


def in_blocks(
    result: Any, x: Tensor, dtype: torch.dtype, axis: int, block: int
) -> Iterator[Comparison]:
    data, scale = result
    across = -3 - axis
    for index in {0, len(x) - 1} if x.dim() == 3 else [...]:
        found = _sampled(data[index], across), take(scale[index], across - 1)
        wanted = plain.in_blocks(take(x[index], across), dtype, axis, block)
        yield from _same("rows'" if axis == -1 else "columns'", found, wanted)


def in_both_blocks(result: Any, x: Tensor, dtype: torch.dtype) -> Iterator[Comparison]:
    yield from in_blocks(result[:2], x, dtype, -1, BLOCK)
    yield from in_blocks(result[2:], x, dtype, -2, BLOCK)


def in_grouped_blocks(
    result: Any, x: Tensor, dtype: torch.dtype, counts: Counts
) -> Iterator[Comparison]:
    spans = list(plain.spans(counts))
    for group in notable(counts):
        rows = spans[group]
        scale = result[1][rows.start // PAIR + group :][: plain.pairs_in(counts[group])]
        yield from in_blocks((result[0][rows], scale), x[rows], dtype, -2, BLOCK)


def scaled(
    result: Any, x: Tensor, scale: Tensor, dtype: torch.dtype, counts: Counts
) -> Iterator[Comparison]:
    spans = list(plain.spans(counts))
    for group in notable(counts):
        rows = spans[group]
        wanted = plain.saturated(take(x[rows], 0).float() * scale[group], dtype)
        yield Comparison("the values", _sampled(result[0][rows], 0).float(), wanted.float())
        low, high = torch.aminmax(x[rows])
        yield Comparison("the maximum", result[1][group].float(), torch.maximum(-low, high).float())


def _corners(matrix: Tensor) -> Tensor:
    return take(take(matrix, 0), 1)


def _sampled_product(a: Operand, b: Operand) -> Sum:
    left, right = (
        Operand(_sampled(x.data, 0), take(x.scale, 0) if x.is_mx else x.scale).values()
        for x in (a, b)
    )
    # No page says in how many bits the cube unit sums FP8, so it is held to bf16's.
    total = Sum(torch.bfloat16)
    for part in parts(left.shape[1], 32) or [slice(0, 0)]:
        total.add_product(left[:, part], right[:, part].t())
    return total


def product(result: Tensor, a: Operand, b: Operand, counts: Counts | None) -> Iterator[Comparison]:
    chosen = {0}
    if counts is not None:
        is_idle_written = b.data.dim() == 2 and 0 in counts
        chosen = {*notable(counts), *([counts.index(0)] if is_idle_written else [])}
    for group, place, x, y in plain.factors(a, b, counts):
        if group in chosen:
            total = _sampled_product(x, y)
            yield Comparison("the result", _corners(result[place]), total.value, total.slack())


def before_adding(total: Tensor, *_: Tensor) -> guard.Before:
    if total.nbytes <= guard.LARGEST_COPY:
        return guard.Before(_corners(total).clone(), guard.restorer([total]))
    # A step's first micro-batch adds to zeros, and those need no copy.
    is_touched = total.any()

    def undo() -> bool:
        if was_zero := not is_touched.item():
            total.zero_()
        return was_zero

    return guard.Before(_corners(total).clone(), undo)


def added(before: Tensor, total: Tensor, *operands: Tensor) -> Iterator[Comparison]:
    addend = _sampled_product(Operand(*operands[:2]), Operand(*operands[2:]))
    slack = addend.slack() + before.abs() * ACCUMULATION
    yield Comparison("the addend", _corners(total) - before, addend.value, slack)


def adding_rehearsal(total: Tensor, a: Tensor, _: Tensor, b: Tensor, __: Tensor) -> tuple[Any, ...]:
    """A job's first total holds zeros, and would hide a kernel that overwrites it."""
    numbers = torch.arange(3 * PAIR * PAIR, dtype=torch.float32, device=total.device).sin()
    start, *pair = numbers.view(3, PAIR, PAIR)
    left, right = (
        Operand(*plain.in_blocks(x, like.dtype, -2, BLOCK)).t()
        for x, like in zip(pair, (a, b), strict=True)
    )
    return start * 4, *left, *right
