"""The A5's quantisers, after ops-nn's quant/. Only their FP8 results are emulated."""

from __future__ import annotations

from collections.abc import Callable
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor

from npu_adapter.emulator.chips import A5, current_chip
from npu_adapter.emulator.operators.definition import FLOATS, define, require
from npu_adapter.emulator.operators.pages import Page, nn_page
from npu_adapter.emulator.operators.strides import count_hidden_copies

#: By torch's number for the dtype, and by torch_npu's.
FP8 = {
    **dict.fromkeys((23, 291), torch.float8_e5m2),
    **dict.fromkeys((24, 292), torch.float8_e4m3fn),
}
_HALVES = torch.float16, torch.bfloat16
_NAN_SCALE = 255

_MX = nn_page("npu_dynamic_mx_quant", "quant/dynamic_mx_quant", "DynamicMxQuantV2")
_DUAL = nn_page(
    "npu_dynamic_mx_quant_with_dual_axis",
    "quant/dynamic_mx_quant_with_dual_axis",
    "DynamicMxQuantWithDualAxisV2",
)
_GROUPED = nn_page(
    "npu_grouped_dynamic_mx_quant", "quant/grouped_dynamic_mx_quant", "GroupedDynamicMxQuantV2"
)
_MAX = nn_page("npu_quant_max", "quant/quant_max", "QuantMax")
_GROUPED_MAX = nn_page("npu_quant_max", "quant/grouped_quant_max", "GroupedQuantMax")


def only_on_a5(page: Page, kernel: Callable[..., Any]) -> Callable[..., Any]:
    """The wheel's shape kernels do not look at the chip, so only a launch is refused."""

    def launch(*args: Any, **kwargs: Any) -> Any:
        page.require(current_chip() is A5, "only an A5 has it in FP8")
        return kernel(*args, **kwargs)

    return launch


def _format(page: Page, code: int, options: dict[str, Any]) -> torch.dtype:
    require(code in FP8, f"the emulator's {page.operator} gives only FP8, not the type {code}")
    require(not options.get("max_low_bound"), "the emulator lacks max_low_bound")
    page.require(options["round_mode"] == "rint", "FP8 is rounded only with rint")
    page.require(options.get("scale_alg") in (None, 0, 1), "FP8 takes scale_alg 0 or 1")
    page.require(not options.get("dst_type_max"), "dst_type_max is for FP4")
    return FP8[code]


def _saturated(values: Tensor, dtype: torch.dtype) -> Tensor:
    largest = torch.finfo(dtype).max
    return values.clamp(-largest, largest).to(dtype)


def _exponents(amax: Tensor, dtype: torch.dtype, scale_alg: int | None) -> Tensor:
    """As ComputeScaleCublas and ComputeScaleOcp in dynamic_mx_quant_tail_axis_fp8.h."""
    largest = torch.tensor(torch.finfo(dtype).max, dtype=torch.float32, device="cpu")
    if scale_alg:
        bits = (amax * largest.reciprocal()).view(torch.int32)
        exponent, mantissa = bits >> 23, bits & 0x7FFFFF
        exponent += torch.where(exponent > 0, mantissa > 0, mantissa > 0x400000)
    else:
        above = (largest.view(torch.int32) >> 23) - 127
        exponent = ((amax.view(torch.int32) >> 23) - above).clamp(min=0)
    return exponent.masked_fill(~amax.isfinite(), _NAN_SCALE)


def _in_blocks(
    x: Tensor, axis: int, block: int, dtype: torch.dtype, scale_alg: int | None
) -> tuple[Tensor, Tensor]:
    axis %= x.dim()
    length = x.shape[axis]
    # A short block is filled with zeros, and so is the other half of a last pair.
    padded = torch.nn.functional.pad(x.movedim(axis, -1).float(), (0, -length % (2 * block)))
    blocks = padded.unflatten(-1, (padded.shape[-1] // (2 * block), 2, block))
    exponent = _exponents(blocks.abs().amax(-1), dtype, scale_alg)
    factor = ((254 - exponent) << 23).view(torch.float32)
    factor = factor.masked_fill(exponent == _NAN_SCALE, torch.nan)
    y = _saturated((blocks * factor[..., None]).flatten(-3)[..., :length], dtype)
    return y.movedim(-1, axis), exponent.to(torch.uint8).movedim(-2, axis)


def _empty_blocks(x: Tensor, axis: int, block: int, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    shape = [*x.shape, 2]
    shape[axis % x.dim()] = -(-x.shape[axis] // (2 * block))
    return x.new_empty(x.shape, dtype=dtype), x.new_empty(shape, dtype=torch.uint8)


def _check_mx(x: Tensor, options: dict[str, Any]) -> tuple[int, int, torch.dtype]:
    axis, block = options["axis"], options["block_size"]
    _MX.require(x.dtype in FLOATS and 1 <= x.dim() <= 7, "x is a float of 1 to 7 dimensions")
    _MX.require(-x.dim() <= axis < x.dim(), "axis is out of range")
    _MX.require(block % 32 == 0 and 0 < block <= 1024, "a block is a multiple of 32, up to 1024")
    _MX.require(
        x.dtype in _HALVES or block == 32 <= x.shape[axis], "float32 needs whole blocks of 32"
    )
    return axis, block, _format(_MX, options["dst_type"], options)


def _mx(x: Tensor, **options: Any) -> tuple[Tensor, Tensor]:
    count_hidden_copies(x)
    return _in_blocks(x, *_check_mx(x, options), options["scale_alg"])


def _check_dual(x: Tensor, options: dict[str, Any]) -> torch.dtype:
    _DUAL.require(x.dtype in _HALVES, f"x cannot be {x.dtype}")
    _DUAL.require(2 <= x.dim() <= 7, "x takes 2 to 7 dimensions")
    return _format(_DUAL, options["dst_type"], options)


def _dual(x: Tensor, **options: Any) -> tuple[Tensor, ...]:
    how = 32, _check_dual(x, options), options["scale_alg"]
    count_hidden_copies(x)
    return *_in_blocks(x, -1, *how), *_in_blocks(x, -2, *how)


def _dual_shapes(x: Tensor, **options: Any) -> tuple[Tensor, ...]:
    dtype = _check_dual(x, options)
    return *_empty_blocks(x, -1, 32, dtype), *_empty_blocks(x, -2, 32, dtype)


def _grouped_shapes(x: Tensor, ends: Tensor, **options: Any) -> tuple[Tensor, Tensor]:
    _GROUPED.require(x.dtype in _HALVES and x.dim() == 2, "x is 2-D, in half precision")
    _GROUPED.require(ends.dtype == torch.int32, "group_index must be int32")
    _GROUPED.require(ends.dim() == 1 and len(ends), "group_index is 1-D, and not empty")
    _GROUPED.require(options["blocksize"] == 32, "a block has 32 values")
    y = x.new_empty(x.shape, dtype=_format(_GROUPED, options["dst_type"], options))
    # The kernel leaves the rows between two groups' scales unwritten.
    shape = len(x) // 64 + len(ends), x.shape[1], 2
    return y, x.new_full(shape, _NAN_SCALE, dtype=torch.uint8)


def _grouped(x: Tensor, ends: Tensor, **options: Any) -> tuple[Tensor, Tensor]:
    y, scales = _grouped_shapes(x, ends, **options)
    spans = list(pairwise([0, *ends.tolist()]))
    _GROUPED.require(
        all(start <= end for start, end in spans) and spans[-1][1] == len(x),
        "group_index must not decrease, and ends at x's rows",
    )
    count_hidden_copies(x)
    for group, (start, end) in enumerate(spans):
        if end > start:
            y[start:end], own = _in_blocks(x[start:end], 0, 32, y.dtype, options["scale_alg"])
            scales[start // 64 + group :][: len(own)] = own
    return y, scales


def _max_shapes(x: Tensor, scale: Tensor, **options: Any) -> tuple[Tensor, Tensor]:
    ends = options["group_list"]
    groups = 1 if ends is None else max(len(ends), 1)
    page = _MAX if groups == 1 else _GROUPED_MAX
    page.require(x.dtype in FLOATS and x.dim() <= 8, "x is a float of up to 8 dimensions")
    page.require(scale.dtype == torch.float32, "the scale must be float32")
    page.require(scale.shape == (groups,), f"the scale's shape must be [{groups}]")
    if groups > 1:
        page.require(x.dim() >= 2 and ends.dtype == torch.int64, "int64 groups split a matrix")
        page.require(groups <= 384, "at most 384 groups")
    dtype = _format(page, options["dst_dtype"], options)
    return x.new_empty(x.shape, dtype=dtype), x.new_empty(groups)


def _max(x: Tensor, scale: Tensor, **options: Any) -> tuple[Tensor, Tensor]:
    y, amax = _max_shapes(x, scale, **options)
    spans = list(pairwise([0, *(options["group_list"].tolist() if len(amax) > 1 else [len(x)])]))
    _GROUPED_MAX.require(
        len(amax) == 1 or (all(start < end for start, end in spans) and spans[-1][1] == len(x)),
        "group_list must increase, from above 0 to x's rows",
    )
    count_hidden_copies(x)
    for group, (start, end) in enumerate(spans if x.numel() else ()):
        y[start:end] = _saturated(x[start:end].float() * scale[group], y.dtype)
        amax[group] = x[start:end].abs().max()
    return y, amax


define(
    'npu_dynamic_mx_quant(Tensor input, *, int axis=-1, str round_mode="rint", int dst_type=296, '
    "int block_size=32, int? scale_alg=0, float dst_type_max=0.0, float max_low_bound=0.0) "
    "-> (Tensor, Tensor)",
    only_on_a5(_MX, _mx),
    shapes=lambda x, **options: _empty_blocks(x, *_check_mx(x, options)),
)
define(
    'npu_dynamic_mx_quant_with_dual_axis(Tensor input, *, str round_mode="rint", '
    "int dst_type=296, int scale_alg=0, float? dst_type_max=0.0) "
    "-> (Tensor, Tensor, Tensor, Tensor)",
    only_on_a5(_DUAL, _dual),
    shapes=_dual_shapes,
)
define(
    'npu_grouped_dynamic_mx_quant(Tensor x, Tensor group_index, *, str round_mode="rint", '
    "int dst_type=23, int blocksize=32, int? scale_alg=0, float? dst_type_max=0.0) "
    "-> (Tensor, Tensor)",
    only_on_a5(_GROUPED, _grouped),
    shapes=_grouped_shapes,
)
define(
    'npu_quant_max(Tensor x, Tensor scale, *, str round_mode="rint", int dst_dtype=291, '
    "Tensor? group_list=None) -> (Tensor, Tensor)",
    only_on_a5(_MAX, _max),
    shapes=_max_shapes,
)
