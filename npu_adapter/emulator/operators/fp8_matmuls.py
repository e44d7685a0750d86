"""The A5's matmuls of FP8 operands, with one scale for a tensor or with MX scales."""

from __future__ import annotations

from itertools import pairwise
from typing import Any

import torch
from torch import Tensor

from npu_adapter.emulator.operators.definition import define, require
from npu_adapter.emulator.operators.fp8 import FP8, only_on_a5
from npu_adapter.emulator.operators.pages import Page, nn_page, transformer_page

_E8M0 = 293
_RESULTS = {5: torch.float16, 6: torch.float32, 15: torch.bfloat16}

_MATMUL = nn_page("npu_quant_matmul", "matmul/quant_batch_matmul_v4", "QuantMatmulV5")
_ADD = nn_page(
    "npu_add_quant_matmul_", "matmul/quant_batch_matmul_inplace_add", "QuantBatchMatmulInplaceAdd"
)
_GROUPED = transformer_page(
    "npu_grouped_matmul", "e033f88", "gmm/grouped_matmul", "GroupedMatmulV5"
)


def _values(x: Tensor, scale: Tensor) -> Tensor:
    """`x` is [rows, k], and its MX scales are [rows, pairs, 2]."""
    if scale.is_floating_point():
        return x.float()
    factors = scale.contiguous().view(torch.float8_e8m0fnu).float().flatten(1)
    return x.float() * factors.repeat_interleave(32, 1)[:, : x.shape[1]]


def _product(x1: Tensor, scale1: Tensor, x2: Tensor, scale2: Tensor) -> Tensor:
    if scale1.is_floating_point():
        return (x1.float() @ x2.float()) * scale2.reshape(-1) * scale1.reshape(-1, 1)
    return _values(x1, scale1) @ _values(x2.t(), scale2.transpose(0, 1)).t()


def _is_transposed(tensor: Tensor, dim: int) -> bool:
    return tensor.stride(dim + 1) == tensor.stride(dim) * tensor.shape[dim]


def _check_operands(page: Page, x1: Tensor, x2: Tensor) -> None:
    is_fp8 = {x1.dtype, x2.dtype} <= {*FP8.values()}
    require(is_fp8, f"the emulator's {page.operator} takes scales only with FP8")
    page.require(x1.shape[-1] == x2.shape[-2], "the operands differ in K")
    page.require(x1.shape[-1], "K cannot be 0")
    for x in (x1, x2):
        page.require(x.is_contiguous() or x.mT.is_contiguous(), "operands are dense or transposed")


def _check_mx(page: Page, x: Tensor, scale: Tensor, code: int | None, shape: list[int]) -> None:
    page.require(code == _E8M0 and scale.element_size() == 1, "MX scales are float8_e8m0fnu")
    page.require(list(scale.shape) == [*shape, 2], f"an MX scale's shape must be {[*shape, 2]}")
    dim = x.dim() - 2
    page.require(
        (1, 1) in (x.shape[dim:], scale.shape[dim:-1])
        or _is_transposed(x, dim) == _is_transposed(scale, dim),
        "an operand and its scale must be transposed alike",
    )


def _check_dense_mx(
    page: Page, x1: Tensor, x2: Tensor, scales: Any, codes: Any, sizes: Any
) -> None:
    pairs = -(-len(x2) // 64)
    page.require(list(sizes or ()) == [1, 1, 32], "group_sizes must be [1, 1, 32]")
    _check_mx(page, x1, scales[0], codes[0], [len(x1), pairs])
    _check_mx(page, x2, scales[1], codes[1], [pairs, x2.shape[1]])


def _result_type(page: Page, code: int | None) -> torch.dtype:
    page.require(code in _RESULTS, "output_dtype must be float16, bfloat16 or float32")
    return _RESULTS[code or 0]


def _matmul_shapes(x1: Tensor, x2: Tensor, scale: Tensor, **options: Any) -> Tensor:
    own = options["pertoken_scale"]
    asked = [k for k in ("offset", "x1_dtype", "x2_dtype", "y_scale") if options[k] is not None]
    require(not asked, f"the emulator's npu_quant_matmul lacks {asked}")
    require(x1.dim() == x2.dim() == 2, "the emulator's npu_quant_matmul takes only matrices")
    require(own is not None, "the emulator's npu_quant_matmul needs pertoken_scale")
    _check_operands(_MATMUL, x1, x2)
    if scale.is_floating_point():
        require(scale.dim() == 1, "the emulator's npu_quant_matmul lacks blocks of float32 scales")
        _MATMUL.require(own.dtype == scale.dtype == torch.float32, "these scales must be float32")
        _MATMUL.require(own.shape in ((1,), x1.shape[:1]), "x1 has one scale, or one for a row")
        _MATMUL.require(len(scale) in (1, x2.shape[1]), "x2 has one scale, or one for a column")
    else:
        codes = options["pertoken_scale_dtype"], options["scale_dtype"]
        _check_dense_mx(_MATMUL, x1, x2, (own, scale), codes, options["group_sizes"])
    bias = options["bias"]
    _MATMUL.require(bias is None or bias.dtype == torch.float32, "the bias must be float32")
    return x1.new_empty(len(x1), x2.shape[1], dtype=_result_type(_MATMUL, options["output_dtype"]))


def _matmul(x1: Tensor, x2: Tensor, scale: Tensor, **options: Any) -> Tensor:
    dtype = _matmul_shapes(x1, x2, scale, **options).dtype
    product = _product(x1, options["pertoken_scale"], x2, scale)
    return (product if options["bias"] is None else product + options["bias"]).to(dtype)


def _add_shapes(total: Tensor, x1: Tensor, x2: Tensor, scale: Tensor, **options: Any) -> Tensor:
    _ADD.require(x1.dim() == x2.dim() == 2, "the operands must be 2-D")
    _check_operands(_ADD, x1, x2)
    _ADD.require(x1.mT.is_contiguous() and x2.is_contiguous(), "only x1 is transposed")
    _ADD.require(total.dtype == torch.float32, "the total must be float32")
    _ADD.require(total.shape == (len(x1), x2.shape[1]), "the total must have the product's shape")
    _ADD.require(options["x1_scale"] is not None, "x1 needs a scale")
    codes = options["x1_scale_dtype"], options["x2_scale_dtype"]
    _check_dense_mx(_ADD, x1, x2, (options["x1_scale"], scale), codes, options["group_sizes"])
    return total


def _add(total: Tensor, x1: Tensor, x2: Tensor, scale: Tensor, **options: Any) -> Tensor:
    _add_shapes(total, x1, x2, scale, **options)
    return total.add_(_product(x1, options["x1_scale"], x2, scale))


def grouped_shapes(xs: list[Tensor], weights: list[Tensor], **options: Any) -> list[Tensor]:
    """The form of ``npu_grouped_matmul`` that has scales."""
    lists: Any = xs, weights, options["scale"], options["per_token_scale"] or ()
    _GROUPED.require(all(len(each) == 1 for each in lists), "each list holds one tensor")
    (x,), (weight,), (scale,), (own,) = lists
    ends, is_inner = options["group_list"], options["group_type"] == 2
    _check_operands(_GROUPED, x, weight)
    _GROUPED.require(options["group_type"] in (0, 2), "group_type must be 0 or 2")
    _GROUPED.require(options["split_item"] in (2, 3), "split_item must be 2 or 3")
    _GROUPED.require(not options["bias"], "FP8 takes no bias")
    _GROUPED.require(ends is not None and ends.dtype == torch.int64, "group_list must be int64")
    _GROUPED.require(1 <= (groups := len(ends)) <= 1024, "group_list takes 1 to 1024 groups")
    (rows, inner), columns = x.shape, weight.shape[-1]
    if is_inner:
        _GROUPED.require(x.mT.is_contiguous() and weight.is_contiguous(), "only x is transposed")
    else:
        _GROUPED.require(x.is_contiguous(), "x may be transposed only for group_type 2")
    _GROUPED.require(weight.shape[:-2] == (groups,) * (not is_inner), "one weight for each group")
    if scale.is_floating_point():
        _GROUPED.require(own.dtype == scale.dtype == torch.float32, "these scales must be float32")
        require(
            scale.shape == (groups,) and own.shape in ((groups,), (groups, 1)),
            "the emulator's npu_grouped_matmul takes one float32 scale for each group",
        )
    else:
        pairs = inner // 64 + groups if is_inner else -(-inner // 64)
        _check_mx(_GROUPED, x, own, options["per_token_scale_dtype"], [rows, pairs])
        shape = [*weight.shape[:-2], pairs, columns]
        _check_mx(_GROUPED, weight, scale, options["scale_dtype"], shape)
    dtype = _result_type(_GROUPED, options["output_dtype"])
    return [x.new_empty(*[groups] * is_inner, rows, columns, dtype=dtype)]


def _grouped(xs: list[Tensor], weights: list[Tensor], **options: Any) -> list[Tensor]:
    (result,) = grouped_shapes(xs, weights, **options)
    (x,), (weight,), (scale,), (own,) = xs, weights, options["scale"], options["per_token_scale"]
    ends, is_inner = options["group_list"], options["group_type"] == 2
    spans = list(pairwise([0, *(ends.cumsum(0) if options["group_list_type"] else ends).tolist()]))
    _GROUPED.require(
        all(start <= end for start, end in spans) and spans[-1][1] == x.shape[is_inner],
        "group_list must not decrease, and covers x",
    )
    # With as many rows as groups, such a scale is read as one for each row.
    is_by_row = not scale.is_floating_point() or own.shape == x.shape[:1]
    for group, (start, end) in enumerate(spans):
        part = slice(start, end)
        if not is_inner:
            scales = own[part] if is_by_row else own[group]
            result[part] = _product(x[part], scales, weight[group], scale[group])
        elif scale.is_floating_point():
            result[group] = _product(x[:, part], own[group], weight[part], scale[group])
        else:
            first = start // 64 + group
            pairs = slice(first, first + -(-(end - start) // 64))
            result[group] = _product(x[:, part], own[:, pairs], weight[part], scale[pairs])
    return [result]


grouped = only_on_a5(_GROUPED, _grouped)


def _flops(call: Any) -> float:
    return 2 * call.x1.numel() * call.x2.shape[-1]


define(
    "npu_quant_matmul(Tensor x1, Tensor x2, Tensor scale, *, Tensor? offset=None, "
    "Tensor? pertoken_scale=None, Tensor? bias=None, int? output_dtype=None, int? x1_dtype=None, "
    "int? x2_dtype=None, int? pertoken_scale_dtype=None, int? scale_dtype=None, "
    "int[]? group_sizes=None, Tensor? y_scale=None) -> Tensor",
    only_on_a5(_MATMUL, _matmul),
    shapes=_matmul_shapes,
    flops=_flops,
)
define(
    "npu_add_quant_matmul_(Tensor(a!) input, Tensor x1, Tensor x2, Tensor x2_scale, *, "
    "Tensor? x1_scale=None, int[]? group_sizes=None, int? x1_dtype=None, int? x2_dtype=None, "
    "int? x1_scale_dtype=None, int? x2_scale_dtype=None) -> Tensor(a!)",
    only_on_a5(_ADD, _add),
    shapes=_add_shapes,
    flops=_flops,
)
