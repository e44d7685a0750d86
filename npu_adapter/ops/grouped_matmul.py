"""Multiplies each expert's rows by that expert's weight, in one launch for all experts."""

from __future__ import annotations

from collections.abc import Hashable, Iterator, Sequence
from operator import attrgetter
from typing import Any

import torch
import torch_npu
from torch import Tensor

from npu_adapter.ops.derivatives import first_order_only
from npu_adapter.ops.fallback import falls_back, why_not_kernel_input
from npu_adapter.ops.group_ends import group_ends
from npu_adapter.ops.guard import Guarded, matmuls, rounded
from npu_adapter.ops.guard.limits import Comparison

_MOST_IN_A_LIST, _MOST_STACKED, _WIDEST = 128, 1024, 65535
_SPLIT_ROWS, _SPLIT_INNER = 0, 2

Counts = tuple[int, ...]


def grouped_matmul(x: Tensor, weights: Tensor | Sequence[Tensor], counts: Sequence[int]) -> Tensor:
    """`x` is [rows, k], `weights` holds a [k, n] for each expert, and `counts` their rows."""
    counts = tuple(counts)
    if len(counts) != len(weights) or sum(counts) != len(x):
        raise ValueError(
            f"{len(weights)} experts and {len(x)} rows do not fit the tokens per expert {counts}."
        )
    if torch.is_autocast_enabled(x.device.type):
        x = x.to(torch.get_autocast_dtype(x.device.type))
    operands = [weights] if isinstance(weights, Tensor) else weights
    if set(map(attrgetter("dtype"), operands)) != {x.dtype}:
        operands = [weight.to(x.dtype) for weight in operands]
    # One expert is a plain matmul, and no rows still have to give every weight a gradient.
    if len(counts) == 1 or not len(x) or falls_back("npu_grouped_matmul", _why_not(x, weights)):
        each = operands[0].unbind() if isinstance(weights, Tensor) else operands
        return torch.cat([rows @ w for rows, w in zip(x.split(counts), each, strict=True)])
    return _GroupedMatmul.apply(x.contiguous(), counts, *operands)


def weight_gradients(left: Tensor, right: Tensor, counts: Counts) -> Tensor:
    """``left.T @ right`` of each expert's rows, as [experts, k, n]. Without autograd."""
    like = left.new_empty(()).expand(len(counts), left.shape[1], right.shape[1])
    if len(counts) == 1 or not len(left) or falls_back("npu_grouped_matmul", _why_not(left, like)):
        return _plain(left.mT, [right], left, counts, _SPLIT_INNER)
    ends = group_ends(counts, left.device)
    return _multiply(left.contiguous().mT, [right.contiguous()], ends, counts, _SPLIT_INNER)


def _why_not(x: Tensor, weights: Tensor | Sequence[Tensor]) -> str | None:
    if len(weights) > _MOST_STACKED:
        return f"there are more than {_MOST_STACKED} local experts"
    if max(weights[0].shape) > _WIDEST:
        return f"a weight is wider than {_WIDEST}"
    return why_not_kernel_input(x)


def _launch(x: Tensor, weights: list[Tensor], ends: Tensor, _: Counts, group_type: int) -> Tensor:
    if len(weights) > 1 and (
        len(weights) > _MOST_IN_A_LIST
        or x.dtype == torch.float32
        or len(set(map(Tensor.stride, weights))) > 1  # All are transposed, or none.
    ):
        weights = [torch.stack(weights)]
    return torch_npu.npu_grouped_matmul(
        [x], weights, group_list=ends, split_item=3, group_type=group_type, group_list_type=0
    )[0]


def _each(weights: list[Tensor]) -> Any:
    return weights[0] if weights[0].dim() == 3 else weights


def _plain(x: Tensor, weights: list[Tensor], _: Tensor, counts: Counts, group_type: int) -> Tensor:
    if group_type == _SPLIT_ROWS:
        return torch.cat([a @ b for a, b in zip(x.split(counts), _each(weights), strict=True)])
    pairs = zip(x.split(counts, 1), weights[0].split(counts), strict=True)
    return torch.stack([a @ b for a, b in pairs])


def _kind(x: Tensor, weights: list[Tensor], _: Tensor, counts: Counts, group_type: int) -> Hashable:
    first, by_rows = weights[0], group_type == _SPLIT_ROWS
    rows, width = x.shape if by_rows else reversed(x.shape)
    layout = group_type, len(weights), first.is_contiguous()
    return x.dtype, layout, len(counts), 0 in counts, rounded(rows), width, first.shape[-1]


def _compare(
    result: Tensor, x: Tensor, weights: list[Tensor], _: Tensor, counts: Counts, group_type: int
) -> Iterator[Comparison]:
    if group_type == _SPLIT_ROWS:
        return matmuls.by_rows(result, x, _each(weights), counts)
    return matmuls.by_inner(result, x, weights[0], counts)


_multiply = Guarded("npu_grouped_matmul", "grouped_matmul", _launch, _plain, _kind, _compare)


class _GroupedMatmul(torch.autograd.Function):
    """The operator has no gradient of its own, and would leave `.grad` at None in silence."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, counts: tuple[int, ...], *weights: Tensor) -> Tensor:
        ctx.groups = group_ends(counts, x.device), counts
        ctx.save_for_backward(x, *weights)
        return _multiply(x, list(weights), *ctx.groups, _SPLIT_ROWS)

    @staticmethod
    @first_order_only("The grouped matmul of experts")
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        x, *weights = ctx.saved_tensors
        gradient = gradient.contiguous()
        for_x = None
        if ctx.needs_input_grad[0]:
            transposes = list(map(attrgetter("mT"), weights))
            for_x = _multiply(gradient, transposes, *ctx.groups, _SPLIT_ROWS)
        if not any(ctx.needs_input_grad[2:]):
            return for_x, None, *[None] * len(weights)
        # In the weights' own memory order, so that autograd need not copy the result. The kernel
        # writes zeros for an expert without rows.
        if weights[0].is_contiguous():
            for_weights = _multiply(x.mT, [gradient], *ctx.groups, _SPLIT_INNER)
        else:
            for_weights = _multiply(gradient.mT, [x], *ctx.groups, _SPLIT_INNER).mT
        return for_x, None, *([for_weights] if weights[0].dim() == 3 else for_weights.unbind())
