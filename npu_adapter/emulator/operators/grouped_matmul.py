"""``npu_grouped_matmul``."""

from __future__ import annotations

from itertools import pairwise
from typing import Any

import torch
from torch import Tensor

from npu_adapter.emulator.operators.definition import FLOATS, define, require

_SPLIT_ROWS, _SPLIT_INNER = 0, 2


def _ends(group_list: Tensor | None, kind: int, total: int) -> list[int]:
    require(group_list is not None, "npu_grouped_matmul: one x needs a group_list")
    assert group_list is not None
    require(group_list.dtype == torch.int64, "npu_grouped_matmul: group_list must be int64")
    require(group_list.dim() == 1 and len(group_list) > 1, "npu_grouped_matmul: too few groups")
    require(kind in (0, 1), f"npu_grouped_matmul: group_list_type {kind} is not emulated")
    ends = [0, *(group_list.cumsum(0) if kind else group_list).tolist()]
    require(ends == sorted(ends), "npu_grouped_matmul: group_list must not decrease")
    require(ends[-1] == total, f"npu_grouped_matmul: group_list covers {ends[-1]} of {total}")
    return ends


def _grouped_matmul(xs: list[Tensor], weights: list[Tensor], **options: Any) -> list[Tensor]:
    group_list, group_type = options.pop("group_list"), options.pop("group_type")
    require(group_type is not None, "npu_grouped_matmul: group_type must be given")
    require(options.pop("split_item") in (2, 3), "npu_grouped_matmul: only one output is emulated")
    kind = options.pop("group_list_type")
    require(not any(options.values()), "npu_grouped_matmul: bias and quantisation are not emulated")
    require(len(xs) == 1 and xs[0].dim() == 2, "npu_grouped_matmul: x must be one 2-D tensor")
    x = xs[0]
    require(x.dtype in FLOATS, f"npu_grouped_matmul does not support {x.dtype}")
    for operand in (x, *weights):
        require(operand.dtype == x.dtype, "npu_grouped_matmul: x and weight differ in dtype")
        dense = operand if operand.is_contiguous() else operand.mT
        require(dense.is_contiguous(), "npu_grouped_matmul: operands must be dense or transposed")
        require(dense.shape[-1] < 65536, "npu_grouped_matmul: last dimensions must be below 65536")

    if group_type == _SPLIT_INNER:
        require(len(weights) == 1 and weights[0].dim() == 2, "npu_grouped_matmul: one 2-D weight")
        require(x.mT.is_contiguous(), "npu_grouped_matmul: group_type 2 needs a transposed x")
        bounds = list(pairwise(_ends(group_list, kind, x.shape[1])))
        result = torch.stack([x[:, a:b].float() @ weights[0][a:b].float() for a, b in bounds])
        # Nothing is documented about the result for an empty group.
        result[[a == b for a, b in bounds]] = torch.nan
        return [result.to(x.dtype)]

    require(
        group_type == _SPLIT_ROWS, f"npu_grouped_matmul: group_type {group_type} is not emulated"
    )
    require(x.is_contiguous(), "npu_grouped_matmul: x may not be transposed for group_type 0")
    if len(weights) == 1:
        require(weights[0].dim() == 3, "npu_grouped_matmul: a single weight must be 3-D")
        require(len(weights[0]) <= 1024, "npu_grouped_matmul: at most 1024 groups")
        weights = list(weights[0])
    else:
        require(len(weights) <= 128, "npu_grouped_matmul: at most 128 weight tensors")
        require(x.dtype != torch.float32, "npu_grouped_matmul: float32 needs a single weight")
    bounds = list(pairwise(_ends(group_list, kind, len(x))))
    require(len(bounds) == len(weights), "npu_grouped_matmul: one weight for each group")
    parts = [x[a:b].float() @ w.float() for (a, b), w in zip(bounds, weights, strict=True)]
    return [torch.cat(parts).to(x.dtype)]


def _grouped_matmul_shapes(xs: list[Tensor], weights: list[Tensor], **options: Any) -> list[Tensor]:
    groups = [len(options["group_list"])] if options["group_type"] == _SPLIT_INNER else []
    return [xs[0].new_empty(*groups, len(xs[0]), weights[0].shape[-1])]


define(
    "npu_grouped_matmul(Tensor[] x, Tensor[] weight, *, Tensor[]? bias=None, Tensor[]? scale=None, "
    "Tensor[]? offset=None, Tensor[]? antiquant_scale=None, Tensor[]? antiquant_offset=None, "
    "Tensor[]? per_token_scale=None, Tensor? group_list=None, Tensor[]? activation_input=None, "
    "Tensor[]? activation_quant_scale=None, Tensor[]? activation_quant_offset=None, "
    "int? split_item=0, int? group_type=None, int? group_list_type=0, int? act_type=0, "
    "int[]? tuning_config=None, int? output_dtype=None, int? x_dtype=None, int? weight_dtype=None, "
    "int? scale_dtype=None, int? per_token_scale_dtype=None) -> Tensor[]",
    _grouped_matmul,
    shapes=_grouped_matmul_shapes,
)
