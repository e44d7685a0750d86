"""Calls of FP8's kernels, which need an A5, and faults to plant in them."""

import functools

import torch

from tests.support.faults import called_with, last_row_dropped, result_changed, scaled
from tests.support.fp8 import E4M3, E5M2


def three_products(recipe, counts=None):
    from npu_adapter.ops.fp8 import matmuls, recipes

    torch.manual_seed(0)
    rows, experts = sum(counts or [90]), [len(counts)] if counts else []
    shapes = (rows, 160), (rows, 48), (*experts, 48, 160)
    x, dy, w = (torch.randn(shape).to("npu", torch.bfloat16) for shape in shapes)
    quantize, wanted = getattr(recipes, recipe), recipes.Wanted(counts=counts)
    x, dy, w = (
        quantize(E4M3, x, wanted),
        quantize(E5M2, dy, wanted),
        quantize(E4M3, w, recipes.Wanted()),
    )
    totals = torch.zeros(len(counts or [0]), 48, 160, device="npu")
    for _ in range(2):
        matmuls.add_products(totals.unbind(), dy.columns, x.columns, counts)
    pairs = (x.rows, w.rows), (dy.rows, w.columns)
    return [totals, *(matmuls.product(a, b, torch.bfloat16, counts) for a, b in pairs)]


CALLS = {
    f"{recipe}{kind}": functools.partial(three_products, recipe, counts)
    for recipe in ("mxfp8", "tensorwise")
    for kind, counts in (("", None), (" experts", (70, 0, 33)))
}


def _bytes_changed(change, index):
    return result_changed(lambda x: change(x.view(torch.uint8)), index)


def _idle_expert_unzeroed(kernel, *args, **options):
    results = kernel(*args, **options)
    if options["group_type"] == 2:
        results[0][1] = 0.01
    return results


_CLIPS, _DUAL = called_with(scale_alg=0), "npu_dynamic_mx_quant_with_dual_axis"
FAULTS = {
    ("npu_dynamic_mx_quant", "clips"): ("mxfp8 experts", _CLIPS),
    (_DUAL, "clips"): ("mxfp8", _CLIPS),
    (_DUAL, "last bit of columns"): ("mxfp8", _bytes_changed(lambda x: x.bitwise_and_(254), 2)),
    ("npu_grouped_dynamic_mx_quant", "scales' place"): (
        "mxfp8 experts",
        _bytes_changed(lambda x: x.copy_(x.roll(1, 0)), 1),
    ),
    ("npu_quant_max", "maximum of 5%"): ("tensorwise experts", scaled(1)),
    ("npu_quant_max", "last row"): ("tensorwise", _bytes_changed(lambda x: x[-1].zero_(), 0)),
    ("npu_quant_matmul", "5%"): ("tensorwise", scaled()),
    ("npu_quant_matmul", "last row"): ("mxfp8", last_row_dropped()),
    ("npu_add_quant_matmul_", "overwritten"): (
        "mxfp8",
        called_with(lambda total, *others: (total.zero_(), *others)),
    ),
    ("npu_grouped_matmul", "5%"): ("mxfp8 experts", scaled(0)),
    ("npu_grouped_matmul", "idle expert"): ("tensorwise experts", _idle_expert_unzeroed),
}
