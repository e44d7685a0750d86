"""``npu_grouped_matmul`` without quantisation, with its groups in a tensor or in a list."""

from __future__ import annotations

from itertools import accumulate, pairwise
from typing import Any

import torch
from torch import Tensor

from npu_adapter.emulator.operators.definition import FLOATS, define, require
from npu_adapter.emulator.operators.strides import count_hidden_copies

_NO_SPLIT, _SPLIT_ROWS, _SPLIT_INNER = -1, 0, 2
_HINTS = ("group_list", "split_item", "group_type", "group_list_type", "tuning_config")
Tensors = list[Tensor]


def _require(condition: object, message: str) -> None:
    require(condition, f"npu_grouped_matmul: {message}")


def _is_transposed(operand: Tensor) -> bool:
    return operand.dim() > 1 and operand.mT.is_contiguous() and not operand.is_contiguous()


def _check_operands(xs: Tensors, weights: Tensors, options: dict[str, Any]) -> None:
    _require(xs and weights, "neither x nor weight could be empty")
    _require(options["split_item"] in (None, 0, 1, 2, 3), "split_item should be one of 0/1/2/3")
    asked = [k for k, v in options.items() if v and k not in ("bias", "output_dtype")]
    _require(set(asked) <= set(_HINTS), f"the emulator lacks quantisation and act_type: {asked}")
    _require(xs[0].dtype in FLOATS, f"the emulator does not support {xs[0].dtype}")
    _require(max(len(xs), len(weights)) <= 128, "at most 128 tensors in a list")
    for operand in (*xs, *weights):
        _require(operand.dtype == xs[0].dtype, "x and weight differ in dtype")
        stored = operand.mT if _is_transposed(operand) else operand
        _require(stored.shape[-1] < 65536, "last dimensions must be below 65536")
        count_hidden_copies(stored)
    # ScalarType's numbers, which is how either schema delivers a dtype.
    own = {torch.float16: 5, torch.float32: 6, torch.bfloat16: 15}[xs[0].dtype]
    _require(options["output_dtype"] in (None, own, xs[0].dtype), "output_dtype must be x's")


def _sizes(ends: list[int], total: int) -> list[int]:
    _require(1 <= len(ends) <= 1024, "group_list takes 1 to 1024 groups")
    sizes = [end - start for start, end in pairwise([0, *ends])]
    _require(min(sizes) >= 0, "group_list must not decrease")
    _require(ends[-1] == total, f"group_list covers {ends[-1]} of {total}")
    return sizes


def _products(xs: Tensors, weights: Tensors, biases: Tensors | None) -> Tensors:
    _require(len(xs) == len(weights), "one weight for each group")
    _require(all(weight.dim() == 2 for weight in weights), "weights in a list must be 2-D")
    products = [x.float() @ weight.float() for x, weight in zip(xs, weights, strict=True)]
    if biases:
        dtype = torch.float16 if xs[0].dtype == torch.float16 else torch.float32
        _require(biases[0].dtype == dtype, f"the bias for {xs[0].dtype} must be {dtype}")
        shapes = [bias.shape for bias in biases]
        _require(shapes == [w.shape[1:] for w in weights], "one bias for each weight's columns")
        products = [product + bias for product, bias in zip(products, biases, strict=True)]
    return [product.to(xs[0].dtype) for product in products]


def _by_rows(xs: Tensors, weights: Tensors, ends: list[int] | None, options: Any) -> Tensors:
    biases, joined = options["bias"], options["split_item"] in (2, 3)
    _require(not any(map(_is_transposed, xs)), "x may be transposed only for group_type 2")
    _require(not joined or all(x.dim() == 2 for x in xs), "x must be 2-D for a single output")
    if len(xs) == 1 and (joined or ends is not None):
        _require(ends is not None, "one x needs a group_list")
        xs = list(xs[0].split(_sizes(ends or [], len(xs[0]))))
        if len(weights) == 1:
            _require(weights[0].dim() == 3, "a single weight must be 3-D")
            weights, biases = list(weights[0]), biases and list(biases[0])
    elif ends is not None:
        _require(joined and ends == list(accumulate(map(len, xs))), "group_list does not fit x")
    products = _products(xs, weights, biases)
    return [torch.cat(products)] if joined else products


def _by_inner(xs: Tensors, weights: Tensors, ends: list[int] | None, options: Any) -> Tensors:
    _require(len(xs) == 1 and xs[0].dim() == 2, "group_type 2 takes one 2-D x")
    _require(xs[0].mT.is_contiguous(), "group_type 2 needs a transposed x")
    _require(not any(map(_is_transposed, weights)), "x and weight cannot both be transposed")
    _require(not options["bias"], "group_type 2 takes no bias")
    if options["split_item"] not in (2, 3):
        return _products(list(xs[0].split(list(map(len, weights)), 1)), weights, None)
    _require(len(weights) == 1 and ends is not None, "one output needs one weight and group_list")
    sizes = _sizes(ends or [], xs[0].shape[1])
    # A group without rows gives zeros, on a card too.
    return [torch.stack(_products(list(xs[0].split(sizes, 1)), [*weights[0].split(sizes)], None))]


def _with_tensor(xs: Tensors, weights: Tensors, **options: Any) -> Tensors:
    groups, axis = options.pop("group_list"), options["group_type"]
    require(axis is not None, "Requires manual passing group_type, current is None.")
    require(axis in (-1, 0, 2), f"The group type must be -1, 0 or 2, but now is [{axis}]")
    _check_operands(xs, weights, options)
    ends = None
    if groups is not None:
        _require(groups.dtype == torch.int64 and groups.dim() == 1, "group_list must be int64, 1-D")
        _require(options["group_list_type"] in (None, 0, 1), "group_list_type 2 is for int8")
        ends = (groups.cumsum(0) if options["group_list_type"] else groups).tolist()
    if axis == _SPLIT_INNER:
        return _by_inner(xs, weights, ends, options)
    joined = options["split_item"] in (2, 3)
    _require(joined == (axis == _SPLIT_ROWS), "split_item is 2 or 3 for group_type 0, else 0 or 1")
    _require(axis != _NO_SPLIT or ends is None, "group_type -1 takes no group_list")
    return _by_rows(xs, weights, ends, options)


def _with_list(xs: Tensors, weights: Tensors, **options: Any) -> Tensors:
    """The older form: it splits rows at cumulative ends, whatever the other arguments say."""
    _check_operands(xs, weights, options)
    return _by_rows(xs, weights, options["group_list"] or None, options)


def _shapes(xs: Tensors, weights: Tensors, **options: Any) -> Tensors:
    inner = options["group_type"] == _SPLIT_INNER
    if options["split_item"] in (2, 3):
        groups = [len(options["group_list"])] if inner else []
        return [xs[0].new_empty(*groups, sum(map(len, xs)), weights[0].shape[-1])]
    pairs = zip(xs * len(weights) if inner else xs, weights, strict=True)
    return [x.new_empty(*x.shape[:-1], weight.shape[-1]) for x, weight in pairs]


_SCHEMA = (
    "npu_grouped_matmul{}(Tensor[] x, Tensor[] weight, *, Tensor[]? bias=None, "
    "Tensor[]? scale=None, Tensor[]? offset=None, Tensor[]? antiquant_scale=None, "
    "Tensor[]? antiquant_offset=None, Tensor[]? per_token_scale=None, {}? group_list=None, "
    "Tensor[]? activation_input=None, Tensor[]? activation_quant_scale=None, "
    "Tensor[]? activation_quant_offset=None, int? split_item=0, int? group_type=None, "
    "int? group_list_type=0, int? act_type=0, {}) -> Tensor[]"
)
_TUNING = (
    "int[]? tuning_config=None, int? output_dtype=None, int? x_dtype=None, int? weight_dtype=None, "
    "int? scale_dtype=None, int? per_token_scale_dtype=None"
)
define(_SCHEMA.format("", "Tensor", _TUNING), _with_tensor, shapes=_shapes)
define(_SCHEMA.format(".List", "int[]", "ScalarType? output_dtype=None"), _with_list)
