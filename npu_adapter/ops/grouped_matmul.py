"""Multiplies each expert's rows by that expert's weight, in one launch for all experts."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
import torch_npu
from torch import Tensor

from npu_adapter.ops.derivatives import first_order_only
from npu_adapter.ops.fallback import falls_back, why_not_kernel_input
from npu_adapter.ops.group_ends import group_ends

_MOST_IN_A_LIST, _MOST_STACKED, _WIDEST = 128, 1024, 65535
_SPLIT_ROWS, _SPLIT_INNER = 0, 2


def grouped_matmul(x: Tensor, weights: Tensor | Sequence[Tensor], counts: Sequence[int]) -> Tensor:
    """`x` is [rows, k], `weights` holds a [k, n] for each expert, and `counts` their rows."""
    counts = tuple(counts)
    if len(counts) != len(weights) or sum(counts) != len(x):
        raise ValueError(
            f"{len(weights)} experts and {len(x)} rows do not fit the tokens per expert {counts}."
        )
    if torch.is_autocast_enabled(x.device.type):
        x = x.to(torch.get_autocast_dtype(x.device.type))
    operands = [w.to(x.dtype) for w in ([weights] if isinstance(weights, Tensor) else weights)]
    # One expert is a plain matmul, and no rows still have to give every weight a gradient.
    if len(counts) == 1 or not len(x) or falls_back("npu_grouped_matmul", _why_not(x, weights)):
        each = operands[0].unbind() if isinstance(weights, Tensor) else operands
        return torch.cat([rows @ w for rows, w in zip(x.split(counts), each, strict=True)])
    return _GroupedMatmul.apply(x.contiguous(), counts, *operands)


def _why_not(x: Tensor, weights: Tensor | Sequence[Tensor]) -> str | None:
    if len(weights) > _MOST_STACKED:
        return f"there are more than {_MOST_STACKED} local experts"
    if max(weights[0].shape) > _WIDEST:
        return f"a weight is wider than {_WIDEST}"
    return why_not_kernel_input(x)


def _multiply(x: Tensor, weights: list[Tensor], ends: Tensor, group_type: int) -> Tensor:
    if len(weights) > 1 and (
        len(weights) > _MOST_IN_A_LIST
        or x.dtype == torch.float32
        or len({weight.stride() for weight in weights}) > 1  # All are transposed, or none.
    ):
        weights = [torch.stack(weights)]
    return torch_npu.npu_grouped_matmul(
        [x], weights, group_list=ends, split_item=3, group_type=group_type, group_list_type=0
    )[0]


class _GroupedMatmul(torch.autograd.Function):
    """The operator has no gradient of its own, and would leave `.grad` at None in silence."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, counts: tuple[int, ...], *weights: Tensor) -> Tensor:
        ctx.ends = group_ends(counts, x.device)
        ctx.save_for_backward(x, *weights)
        return _multiply(x, list(weights), ctx.ends, _SPLIT_ROWS)

    @staticmethod
    @first_order_only("The grouped matmul of experts")
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        x, *weights = ctx.saved_tensors
        gradient = gradient.contiguous()
        for_x = None
        if ctx.needs_input_grad[0]:
            for_x = _multiply(gradient, [w.mT for w in weights], ctx.ends, _SPLIT_ROWS)
        if not any(ctx.needs_input_grad[2:]):
            return for_x, None, *[None] * len(weights)
        # In the weights' own memory order, so that autograd need not copy the result. The kernel
        # writes zeros for an expert without rows.
        if weights[0].is_contiguous():
            for_weights = _multiply(x.mT, [gradient], ctx.ends, _SPLIT_INNER)
        else:
            for_weights = _multiply(gradient.mT, [x], ctx.ends, _SPLIT_INNER).mT
        return for_x, None, *([for_weights] if weights[0].dim() == 3 else for_weights.unbind())
