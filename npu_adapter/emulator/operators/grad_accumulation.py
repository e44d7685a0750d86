"""``npu_grouped_matmul_add_``, after ops-transformer's gmm/grouped_matmul_add."""

from __future__ import annotations

from itertools import pairwise
from typing import Any

import torch
from torch import Tensor

from npu_adapter.emulator.chips import A5
from npu_adapter.emulator.operators.definition import define
from npu_adapter.emulator.operators.pages import BEFORE_A5, transformer_page
from npu_adapter.emulator.operators.strides import count_hidden_copies

_require = transformer_page(
    "npu_grouped_matmul_add_", "11af889", "gmm/grouped_matmul_add", "GroupedMatmulAdd"
).require


def _check(total: Tensor, x: Tensor, weight: Tensor, groups: Tensor, **options: Any) -> Tensor:
    _require(x.dtype in (torch.float16, torch.bfloat16), f"x cannot be {x.dtype}")
    _require(weight.dtype == x.dtype, "x and weight differ in dtype")
    _require(total.dtype == torch.float32, "the total must be float32")
    _require(x.dim() == weight.dim() == 2 and len(x) == len(weight), "x and weight differ in rows")
    _require(groups.dtype == torch.int64 and groups.dim() == 1, "group_list must be int64, 1-D")
    _require(total.dim() in (2, 3), "the total must be 2-D or 3-D")
    shape = len(groups), x.shape[1], weight.shape[1]
    _require(total.shape == shape, f"the total must be 3-D, {list(shape)}", on=[A5])
    # A2 and A3 check none of the rest, and compute something else or write out of bounds.
    form = options["transpose_x"], options["transpose_weight"], options["group_type"]
    _require(form == (True, False, 2), "only x is transposed, and the groups split the rows")
    _require(total.is_contiguous(), "the total must be contiguous")
    _require(
        total.numel() == torch.Size(shape).numel(), "the total needs one matrix for each group"
    )
    _require(len(groups) <= 1024, "at most 1024 groups")
    _require(max(len(x), *shape) <= 2**31 - 16, "each size, in units of 32 bytes, must fit int32")
    _require(max(shape[1:]) < 65536, "last dimensions must be below 65536", on=BEFORE_A5)
    return total


def _add(total: Tensor, x: Tensor, weight: Tensor, groups: Tensor, **options: Any) -> Tensor:
    """Before A5, ``group_list_type`` is dropped: the list always holds cumulative ends."""
    _check(total, x, weight, groups, **options)
    spans = list(pairwise([0, *groups.tolist()]))
    _require(all(start <= end <= len(x) for start, end in spans), "group_list does not fit x")
    count_hidden_copies(x, weight)
    matrices = total.view(len(groups), x.shape[1], weight.shape[1])
    for matrix, (start, end) in zip(matrices, spans, strict=True):
        matrix.addmm_(x[start:end].float().t(), weight[start:end].float())
    return total


define(
    "npu_grouped_matmul_add_(Tensor(a!) input, Tensor x, Tensor weight, Tensor group_list, *, "
    "bool transpose_x=True, bool transpose_weight=False, int group_type=2, "
    "int? group_list_type=0) -> Tensor(a!)",
    _add,
    shapes=_check,
    flops=lambda call: 2 * call.x.numel() * call.weight.shape[1],
)
