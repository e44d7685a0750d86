"""``npu_grouped_matmul_add_``, after ops-transformer's gmm/grouped_matmul_add."""

from __future__ import annotations

from itertools import pairwise
from typing import Any

import torch
from torch import Tensor

from npu_adapter.emulator.operators.definition import define, require
from npu_adapter.emulator.operators.strides import count_hidden_copies


def _require(condition: object, message: str) -> None:
    require(condition, f"npu_grouped_matmul_add_: {message}")


def _add(total: Tensor, x: Tensor, weight: Tensor, groups: Tensor, **options: Any) -> Tensor:
    """Before A5, ``group_list_type`` is dropped: the list always holds cumulative ends."""
    _require(x.dtype in (torch.float16, torch.bfloat16), f"x cannot be {x.dtype}")
    _require(weight.dtype == x.dtype, "x and weight differ in dtype")
    _require(total.dtype == torch.float32, "the total must be float32")
    _require(x.dim() == weight.dim() == 2 and len(x) == len(weight), "x and weight differ in rows")
    _require(groups.dtype == torch.int64 and groups.dim() == 1, "group_list must be int64, 1-D")
    # A card checks none of the rest, and computes something else or writes out of bounds.
    form = options["transpose_x"], options["transpose_weight"], options["group_type"]
    _require(form == (True, False, 2), "only x is transposed, and the groups split the rows")
    shape = len(groups), x.shape[1], weight.shape[1]
    _require(total.is_contiguous(), "the total must be contiguous")
    _require(
        total.numel() == torch.Size(shape).numel(), "the total needs one matrix for each group"
    )
    spans = list(pairwise([0, *groups.tolist()]))
    _require(all(start <= end <= len(x) for start, end in spans), "group_list does not fit x")
    count_hidden_copies(x, weight)
    for matrix, (start, end) in zip(total.view(shape), spans, strict=True):
        matrix.addmm_(x[start:end].float().t(), weight[start:end].float())
    return total


define(
    "npu_grouped_matmul_add_(Tensor(a!) input, Tensor x, Tensor weight, Tensor group_list, *, "
    "bool transpose_x=True, bool transpose_weight=False, int group_type=2, "
    "int? group_list_type=0) -> Tensor(a!)",
    _add,
    shapes=lambda total, *_, **__: total,
)
