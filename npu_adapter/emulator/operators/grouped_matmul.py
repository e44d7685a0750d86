"""``npu_grouped_matmul`` with its groups in a tensor or in a list. fp8_matmuls has it in FP8."""

from __future__ import annotations

from itertools import accumulate, pairwise
from typing import Any

import torch
from torch import Tensor

from npu_adapter.emulator.chips import A5, current_chip
from npu_adapter.emulator.operators import fp8_matmuls
from npu_adapter.emulator.operators.definition import FLOATS, define, require
from npu_adapter.emulator.operators.pages import BEFORE_A5, plugin_page, transformer_page
from npu_adapter.emulator.operators.strides import count_hidden_copies

_PLUGIN = plugin_page("npu_grouped_matmul")
_CANN = transformer_page("npu_grouped_matmul", "0dd10d2", "gmm/grouped_matmul", "GroupedMatmulV5")
_NO_SPLIT, _SPLIT_ROWS, _SPLIT_INNER = -1, 0, 2
_HINTS = ("group_list", "split_item", "group_type", "group_list_type", "tuning_config")
Tensors = list[Tensor]


def _is_transposed(operand: Tensor) -> bool:
    return operand.dim() > 1 and operand.mT.is_contiguous() and not operand.is_contiguous()


def _is_joined(options: dict[str, Any]) -> bool:
    return options["split_item"] in (2, 3)


def _check_operands(xs: Tensors, weights: Tensors, options: dict[str, Any]) -> None:
    _PLUGIN.require(xs and weights, "neither x nor weight could be empty")
    _PLUGIN.require(options["split_item"] in (None, 0, 1, 2, 3), "split_item should be 0 to 3")
    asked = [k for k, v in options.items() if k not in (*_HINTS, "bias", "output_dtype") and v]
    require(not asked, f"the emulator's npu_grouped_matmul lacks {asked}")
    dtype = xs[0].dtype
    require(dtype in FLOATS, f"the emulator's npu_grouped_matmul does not support {dtype}")
    _PLUGIN.require(max(len(xs), len(weights)) <= 128, "at most 128 tensors in a list")
    _PLUGIN.require(all(2 <= x.dim() <= 6 for x in xs), "x takes 2 to 6 dimensions")
    _CANN.require(len(set(map(_is_transposed, weights))) == 1, "transpose all weights, or none")
    for operand in (*xs, *weights):
        _CANN.require(operand.dtype == dtype, "x and weight differ in dtype")
        stored = operand.mT if _is_transposed(operand) else operand
        _CANN.require(stored.shape[-1] < 65536, "last dimensions must be below 65536", on=BEFORE_A5)
        count_hidden_copies(stored)
    # ScalarType's numbers, which is how either schema delivers a dtype.
    own = {torch.float16: 5, torch.float32: 6, torch.bfloat16: 15}[dtype]
    _PLUGIN.require(options["output_dtype"] in (None, own, dtype), "output_dtype must be x's")
    for bias in options["bias"] or ():
        wanted = torch.float16 if dtype == torch.float16 else torch.float32
        also = (dtype, torch.float32) if current_chip() is A5 else ()
        _CANN.require(bias.dtype in (wanted, *also), f"the bias for {dtype} must be {wanted}")


def _check_rows(xs: Tensors, weights: Tensors, groups: int | None, options: Any) -> None:
    joined = _is_joined(options)
    _CANN.require(not any(map(_is_transposed, xs)), "x may be transposed only for group_type 2")
    _CANN.require(not joined or all(x.dim() == 2 for x in xs), "x must be 2-D for a single output")
    is_cut = len(xs) == 1 and (joined or groups is not None)
    _CANN.require(not is_cut or groups is not None, "one x needs a group_list")
    _CANN.require(is_cut or joined or groups is None, "group_list does not fit x")
    if is_cut and len(weights) == 1:
        _CANN.require(weights[0].dim() == 3, "a single weight must be 3-D")
        count = len(weights[0])
    else:
        _CANN.require(all(w.dim() == 2 for w in weights), "weights in a list must be 2-D")
        count = len(weights)
    _CANN.require(count == (groups if is_cut else len(xs)), "one weight for each group")
    pairs = zip(xs * len(weights) if is_cut else xs, weights, strict=True)
    _CANN.require(all(x.shape[-1] == w.shape[-2] for x, w in pairs), "x and weight differ in K")
    _CANN.require(
        not joined or all(w.shape[-1] == weights[0].shape[-1] for w in weights),
        "the weights of a single output must have one N",
    )
    columns = [(*w.shape[:-2], w.shape[-1]) for w in weights]
    _CANN.require(
        not options["bias"] or [bias.shape for bias in options["bias"]] == columns,
        "one bias for each weight's columns",
    )


def _check_inner(xs: Tensors, weights: Tensors, groups: int | None, options: Any) -> None:
    _CANN.require(len(xs) == 1 and xs[0].dim() == 2, "group_type 2 takes one 2-D x")
    _CANN.require(xs[0].mT.is_contiguous(), "group_type 2 needs a transposed x")
    _CANN.require(not any(map(_is_transposed, weights)), "x and weight cannot both be transposed")
    _CANN.require(not options["bias"], "group_type 2 takes no bias")
    _CANN.require(all(w.dim() == 2 for w in weights), "group_type 2 takes 2-D weights")
    _CANN.require(xs[0].shape[1] == sum(map(len, weights)), "x and weight differ in K")
    _CANN.require(
        not _is_joined(options) or (len(weights) == 1 and groups is not None),
        "one output needs one weight and group_list",
    )


def _check(xs: Tensors, weights: Tensors, options: dict[str, Any]) -> None:
    """All that the form with a tensor of groups asks of shapes and dtypes."""
    groups, axis, joined = options["group_list"], options["group_type"], _is_joined(options)
    _PLUGIN.require(axis is not None, "Requires manual passing group_type, current is None.")
    _PLUGIN.require(axis in (-1, 0, 2), f"The group type must be -1, 0 or 2, but now is [{axis}]")
    _check_operands(xs, weights, options)
    if groups is not None:
        _CANN.require(
            groups.dtype == torch.int64 and groups.dim() == 1, "group_list must be int64, 1-D"
        )
        _CANN.require(1 <= len(groups) <= 1024, "group_list takes 1 to 1024 groups")
        _CANN.require(options["group_list_type"] in (None, 0, 1), "group_list_type 2 is for int8")
        _PLUGIN.require(
            len(groups) > 1 or not options["group_list_type"], "a list of sizes needs two groups"
        )
    count = None if groups is None else len(groups)
    if axis == _SPLIT_INNER:
        _check_inner(xs, weights, count, options)
    else:
        _CANN.require(
            joined == (axis == _SPLIT_ROWS), "split_item is 2 or 3 for group_type 0, else 0 or 1"
        )
        _CANN.require(axis != _NO_SPLIT or groups is None, "group_type -1 takes no group_list")
        _check_rows(xs, weights, count, options)
    _PLUGIN.require(
        xs[0].dtype != torch.float32 or len(xs) == len(weights) == 1,
        "float32 takes one x, one weight and one output",
        on=BEFORE_A5,
    )


def _sizes(ends: list[int], total: int) -> list[int]:
    sizes = [end - start for start, end in pairwise([0, *ends])]
    _PLUGIN.require(min(sizes) >= 0, "group_list must not decrease")
    _PLUGIN.require(ends[-1] == total, f"group_list covers {ends[-1]} of {total}")
    return sizes


def _products(xs: Tensors, weights: Tensors, biases: Tensors | None) -> Tensors:
    products = [x.float() @ weight.float() for x, weight in zip(xs, weights, strict=True)]
    if biases:
        products = [product + bias for product, bias in zip(products, biases, strict=True)]
    return [product.to(xs[0].dtype) for product in products]


def _by_rows(xs: Tensors, weights: Tensors, ends: list[int] | None, options: Any) -> Tensors:
    biases = options["bias"]
    if len(xs) == 1 and ends is not None:
        xs = list(xs[0].split(_sizes(ends, len(xs[0]))))
        if len(weights) == 1:
            weights, biases = list(weights[0]), biases and list(biases[0])
    elif ends is not None:
        _PLUGIN.require(ends == list(accumulate(map(len, xs))), "group_list does not fit x")
    products = _products(xs, weights, biases)
    return [torch.cat(products)] if _is_joined(options) else products


def _by_inner(xs: Tensors, weights: Tensors, ends: list[int] | None, options: Any) -> Tensors:
    if not _is_joined(options):
        return _products(list(xs[0].split(list(map(len, weights)), 1)), weights, None)
    sizes = _sizes(ends or [], xs[0].shape[1])
    # A group without rows gives zeros, on a card too.
    return [torch.stack(_products(list(xs[0].split(sizes, 1)), [*weights[0].split(sizes)], None))]


def _with_tensor(xs: Tensors, weights: Tensors, **options: Any) -> Tensors:
    if options["scale"]:
        return fp8_matmuls.grouped(xs, weights, **options)
    _check(xs, weights, options)
    ends = groups = options["group_list"]
    if groups is not None:
        ends = (groups.cumsum(0) if options["group_list_type"] else groups).tolist()
    multiply = _by_inner if options["group_type"] == _SPLIT_INNER else _by_rows
    return multiply(xs, weights, ends, options)


def _with_list(xs: Tensors, weights: Tensors, **options: Any) -> Tensors:
    """The older form: it splits rows at cumulative ends, whatever the other arguments say."""
    ends = options["group_list"] or None
    _check_operands(xs, weights, options)
    _PLUGIN.require(ends is None or 2 <= len(ends) <= 1024, "group_list takes 2 to 1024 groups")
    _check_rows(xs, weights, len(ends) if ends else None, options)
    return _by_rows(xs, weights, ends, options)


def _shapes(xs: Tensors, weights: Tensors, **options: Any) -> Tensors:
    if options["scale"]:
        return fp8_matmuls.grouped_shapes(xs, weights, **options)
    _check(xs, weights, options)
    inner = options["group_type"] == _SPLIT_INNER
    if _is_joined(options):
        groups = [len(options["group_list"])] if inner else []
        return [xs[0].new_empty(*groups, sum(map(len, xs)), weights[0].shape[-1])]
    pairs = zip(xs * len(weights) if inner else xs, weights, strict=True)
    return [x.new_empty(*x.shape[:-1], weight.shape[-1]) for x, weight in pairs]


def _flops(call: Any) -> float:
    """Each element of the left operand meets one row of a weight, whatever the groups."""
    return 2 * sum(x.numel() for x in call.x) * call.weight[0].shape[-1]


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
define(_SCHEMA.format("", "Tensor", _TUNING), _with_tensor, shapes=_shapes, flops=_flops)
define(_SCHEMA.format(".List", "int[]", "ScalarType? output_dtype=None"), _with_list, flops=_flops)
