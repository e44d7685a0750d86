"""Products of FP8 operands. None of these kernels has a gradient."""

from __future__ import annotations

from collections.abc import Hashable, Iterator, Sequence
from typing import Any

import torch
import torch_npu
from torch import Tensor

from npu_adapter.ops.fallback import falls_back
from npu_adapter.ops.fp8 import plain, references
from npu_adapter.ops.fp8.plain import BLOCK, Counts, Operand
from npu_adapter.ops.group_ends import group_ends
from npu_adapter.ops.guard import Guarded, rounded
from npu_adapter.ops.guard.limits import Comparison

_MX_GROUPS = [1, 1, BLOCK]
_MOST_GROUPS = 1024
# From this size, an expert's gradient takes longer to write and read again than to launch alone.
_WORTH_A_LAUNCH = 2**23
# The guard looks for overflows in a call's arguments. Here its reference has them too.
_NO_ARGUMENTS = slice(0, 0)


def _launch(a: Tensor, a_scale: Tensor, b: Tensor, b_scale: Tensor, dtype: Any, _: None) -> Tensor:
    right = Operand(b, b_scale).t()
    code = torch_npu.float8_e8m0fnu if right.is_mx else None
    return torch_npu.npu_quant_matmul(
        a,
        right.data,
        right.scale,
        pertoken_scale=a_scale,
        output_dtype=dtype,
        pertoken_scale_dtype=code,
        scale_dtype=code,
        group_sizes=_MX_GROUPS if right.is_mx else None,
    )


def _launch_grouped(
    a: Tensor, a_scale: Tensor, b: Tensor, b_scale: Tensor, dtype: Any, counts: Counts
) -> Tensor:
    right, is_by_rows = Operand(b, b_scale).t(), b.dim() == 3
    code = torch_npu.float8_e8m0fnu if right.is_mx else None
    if is_by_rows and a_scale.shape == a.shape[:1]:
        a_scale = a_scale[:, None]  # Or CANN would read it as one scale for each row.
    return torch_npu.npu_grouped_matmul(
        [a],
        [right.data],
        scale=[right.scale],
        per_token_scale=[a_scale],
        group_list=group_ends(counts, a.device),
        split_item=3,
        group_type=0 if is_by_rows else 2,
        group_list_type=0,
        output_dtype=dtype,
        scale_dtype=code,
        per_token_scale_dtype=code,
    )[0]


def _plain(a: Tensor, a_scale: Tensor, b: Tensor, b_scale: Tensor, *how: Any) -> Tensor:
    return plain.product(Operand(a, a_scale), Operand(b, b_scale), *how)


def _kind(a: Tensor, a_scale: Tensor, b: Tensor, _: Tensor, dtype: Any, counts: Any) -> Hashable:
    formats = a.dtype, b.dtype, a_scale.dtype, dtype
    rows, inner = a.shape
    # The tokens are the rows of a dense operand, and the sum of a transposed one.
    sizes = (rounded(rows), inner) if a.is_contiguous() else (rows, rounded(inner))
    return formats, sizes, b.shape[:-1], a.stride(1) == 1, b.stride(-1) == 1, 0 in (counts or ())


def _compare(result: Tensor, *args: Any) -> Iterator[Comparison]:
    return references.product(result, Operand(*args[:2]), Operand(*args[2:4]), args[-1])


def _launch_adding(total: Tensor, a: Tensor, a_scale: Tensor, b: Tensor, b_scale: Tensor) -> None:
    right = Operand(b, b_scale).t()
    torch_npu.npu_add_quant_matmul_(
        total,
        a,
        right.data,
        right.scale,
        x1_scale=a_scale,
        group_sizes=_MX_GROUPS,
        x1_scale_dtype=torch_npu.float8_e8m0fnu,
        x2_scale_dtype=torch_npu.float8_e8m0fnu,
    )


def _add_plainly(total: Tensor, *operands: Any) -> None:
    total.add_(_plain(*operands, torch.float32))


_dense = Guarded("npu_quant_matmul", "fp8", _launch, _plain, _kind, _compare, spreads=_NO_ARGUMENTS)
_grouped = Guarded(
    "npu_grouped_matmul",
    "fp8",
    _launch_grouped,
    _plain,
    _kind,
    _compare,
    spreads=_NO_ARGUMENTS,
)
_add = Guarded(
    "npu_add_quant_matmul_",
    "fp8",
    _launch_adding,
    _add_plainly,
    lambda total, a, a_scale, b, _: (a.dtype, b.dtype, total.shape, rounded(a.shape[1])),
    references.added,
    before=references.before_adding,
    rehearsal=references.adding_rehearsal,
    spreads=_NO_ARGUMENTS,
)


def product(a: Operand, b: Operand, dtype: torch.dtype, counts: Counts | None = None) -> Tensor:
    """``a @ b.mT``. `counts` splits the rows of `a` among a stack of `b`, or else the sum."""
    kernel = _dense if counts is None else _grouped
    is_too_many = counts is not None and len(counts) > _MOST_GROUPS
    reason = f"there are more than {_MOST_GROUPS} local experts" if is_too_many else None
    if falls_back(_dense.operator, None) or falls_back(kernel.operator, reason):
        with torch.autocast("npu", enabled=False):
            return plain.product(a, b, dtype, counts)
    return kernel(*a, *b, dtype, counts)


def add_products(totals: Sequence[Tensor], a: Operand, b: Operand, counts: Counts | None) -> None:
    """Add each group's part of the sum in ``a @ b.mT`` to that group's total."""
    first = totals[0]
    if (
        a.is_mx
        and all(total.dtype == torch.float32 and total.is_contiguous() for total in totals)
        and (counts is None or first.numel() >= _WORTH_A_LAUNCH)
        and not falls_back(_add.operator, None)
    ):
        for group, _, x, y in plain.factors(a, b, counts):
            if x.data.numel():
                _add(totals[group], *x, *y)
    elif counts is None:
        first.add_(product(a, b, first.dtype))
    else:
        torch._foreach_add_(list(totals), product(a, b, first.dtype, counts).unbind())
