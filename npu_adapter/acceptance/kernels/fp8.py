"""The A5's quantisers and FP8 matmuls, in the three products of a linear."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from npu_adapter.acceptance.comparison import close, margin, noise, same
from npu_adapter.acceptance.definition import check
from npu_adapter.acceptance.timings import Route, size, timing
from npu_adapter.ops.fp8 import matmuls, recipes
from npu_adapter.ops.fp8.recipes import Wanted

_HOW: dict[str, Any] = {"patch": "fp8", "needs_a5": True}
_E4M3, _E5M2 = torch.float8_e4m3fn, torch.float8_e5m2
# Idle experts, and blocks that end early.
_COUNTS = (70, 0, 1, 200, 33)
#: The quantisers of activations and weights, and their blocks as (along the sum, across it).
_RECIPES: dict[str, Any] = {
    "mxfp8": ((recipes.mxfp8, (32, 1)), (recipes.mxfp8, (32, 1))),
    "blockwise": ((recipes.blockwise, (128, 1)), (recipes.blockwise_weight, (128, 128))),
    "tensorwise": ((recipes.tensorwise, None), (recipes.tensorwise, None)),
}


def _rounded(x: Tensor, dtype: torch.dtype, block: tuple[int, int] | None) -> Tensor:
    """What a matrix that is summed over its columns becomes, in float64."""
    largest, x = torch.finfo(dtype).max, x.float()
    if not x.numel():
        return x.double()
    if block is None:
        scale = torch.tensor(largest) / x.abs().max()
        return (x * scale).clamp(-largest, largest).to(dtype).double() / scale
    tiles = [rows.split(block[0], 1) for rows in x.double().split(block[1])]

    def of_tile(tile: Tensor) -> Tensor:
        step = (tile.abs().max() / largest).log2().ceil().exp2()
        return (tile / step).float().to(dtype).double() * step

    return torch.cat([torch.cat([*map(of_tile, row)], 1) for row in tiles])


def _spread(*shape: int) -> Tensor:
    """Rows and columns of many sizes, so that a scale in the wrong place shows."""
    sizes = 2.0 ** torch.randint(-3, 4, (*shape[:-1], 1))
    return (noise(*shape) * sizes * (1 + 3 * torch.rand(shape[-1]))).bfloat16()


def _three_products(name: str, counts: Sequence[int]) -> list[float]:
    (quantize, block), (quantize_weight, tile) = _RECIPES[name]
    groups = tuple(counts) if len(counts) > 1 else None
    x, dy, w = _spread(sum(counts), 160), _spread(sum(counts), 48), _spread(len(counts), 48, 160)
    wanted = Wanted(counts=groups)
    inputs, gradients = quantize(_E4M3, x.to("npu"), wanted), quantize(_E5M2, dy.to("npu"), wanted)
    weights = quantize_weight(_E4M3, (w if groups else w[0]).to("npu"), Wanted())
    y = matmuls.product(inputs.rows, weights.rows, torch.bfloat16, groups)
    dx = matmuls.product(gradients.rows, weights.columns, torch.bfloat16, groups)
    before = noise(*w.shape) * 100
    totals = before.to("npu", copy=True)
    inner = recipes.in_whole_tiles(groups) if groups and name == "blockwise" else groups
    matmuls.add_products(totals.unbind(), gradients.columns, inputs.columns, inner)

    each = list(zip(x.split(list(counts)), dy.split(list(counts)), w, strict=True))
    of_x = functools.partial(_rounded, dtype=_E4M3, block=block)
    of_dy = functools.partial(_rounded, dtype=_E5M2, block=block)
    of_w = functools.partial(_rounded, dtype=_E4M3, block=tile)
    if block:
        same("the rounded input", inputs.rows.values().cpu().double(), of_x(x))
    for_y = torch.cat([of_x(a) @ of_w(b).t() for a, _, b in each])
    for_dx = torch.cat([of_dy(d) @ of_w(b.t()).t() for _, d, b in each])
    for_dw = torch.stack([of_dy(d.t()) @ of_x(a.t()).t() for a, d, _ in each])
    return [
        close("the result", y, for_y, torch.bfloat16),
        close("the input's gradient", dx, for_dx, torch.bfloat16),
        # A cube unit may sum FP8 in fewer bits than fp32 has.
        close("main_grad", totals, before + for_dw, torch.float16),
    ]


def _add_checks(name: str) -> None:
    claim = f"rounds as TransformerEngine's {name}, in all three matmuls"
    also = " Delayed scaling runs on the same kernels." * (name == "tensorwise")
    check(f"a linear {claim}", name=f"fp8_{name}", fix=also.strip(), **_HOW)(
        lambda: margin(*_three_products(name, [200]))
    )
    check(f"each expert {claim}", name=f"fp8_{name}_experts", **_HOW)(
        lambda: margin(*_three_products(name, _COUNTS))
    )


for _name in _RECIPES:
    _add_checks(_name)


@timing("a linear's three matmuls in MXFP8, with their rounding, against bf16", **_HOW)
def fp8() -> tuple[Route, Route]:
    tokens, hidden, inner = (size(real) for real in (4096, 4096, 12288))
    ones = functools.partial(torch.ones, dtype=torch.bfloat16, device="npu")
    x, w, dy = ones(tokens, hidden), ones(inner, hidden), ones(tokens, inner)
    weight = recipes.mxfp8(_E4M3, w, Wanted())

    def in_fp8() -> Any:
        inputs, gradients = (recipes.mxfp8(_E4M3, each, Wanted()) for each in (x, dy))
        pairs = (inputs.rows, weight.rows), (gradients.rows, weight.columns)
        pairs += ((gradients.columns, inputs.columns),)  # type: ignore[assignment]
        return [matmuls.product(a, b, torch.bfloat16) for a, b in pairs]

    return in_fp8, lambda: (x @ w.t(), dy @ w, dy.t() @ x)
