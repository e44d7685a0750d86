"""How each of TransformerEngine's recipes scales a tensor.

A tensor is ``[rows, columns]``, in groups of rows if `counts` are given, or one weight for each
expert. A linear sums over its columns in one matmul, and over its rows in another.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor
from torch.nn.functional import pad

from npu_adapter.ops.fp8 import plain, quantizers
from npu_adapter.ops.fp8.plain import PAIR, Counts, Operand

_TILE = 128
_FLOAT32_MAX = torch.finfo(torch.float32).max


class Wanted(NamedTuple):
    rows: bool = True
    columns: bool = True
    counts: Counts | None = None
    #: The ranks whose rows together make the tensor.
    group: Any = None


class Quantized(NamedTuple):
    """The tensor as an operand, and its transpose as one. What was not wanted may be None."""

    rows: Any
    columns: Any


Quantizer = Callable[[Tensor, Wanted], Quantized]


def mxfp8(dtype: torch.dtype, x: Tensor, wanted: Wanted) -> Quantized:
    """A power of two for each 32 values of a sum."""
    if wanted.rows and wanted.columns and wanted.counts is None:
        rows, columns = quantizers.in_both_blocks(x, dtype)
        return Quantized(rows, columns.t())
    by_rows = quantizers.in_blocks(x, dtype, -1) if wanted.rows else None
    if not wanted.columns:
        return Quantized(by_rows, None)
    if wanted.counts is None:
        return Quantized(by_rows, quantizers.in_blocks(x, dtype, -2).t())
    return Quantized(by_rows, quantizers.in_grouped_blocks(x, dtype, wanted.counts).t())


def blockwise(dtype: torch.dtype, x: Tensor, wanted: Wanted) -> Quantized:
    """A power of two for each 128 values of a sum: four MX blocks with the same scale.

    CANN's own kernels for such blocks have other scales, and no matmul for a weight's gradient.
    """
    rows = columns = None
    if wanted.rows:
        data, scale = quantizers.in_blocks(x, dtype, -1, _TILE)
        rows = Operand(data, _as_mx(scale.flatten(1), 1, x.shape[1]))
    if wanted.columns:
        counts = wanted.counts and in_whole_tiles(wanted.counts)
        if counts != wanted.counts:
            zeros = x.new_zeros(_TILE, x.shape[1])
            parts = x.split(wanted.counts)
            x = torch.cat([each for part in parts for each in (part, zeros[: -len(part) % _TILE])])
        data, scale = quantizers.in_blocks(x, dtype, -2, _TILE)
        scale = _as_mx(scale.mT.flatten(0, 1), 0, len(x))
        if counts:
            # The grouped matmul skips one pair of scales after each group.
            gap, parts = torch.zeros_like(scale[:1]), scale.split([n // PAIR for n in counts])
            scale = torch.cat([each for part in parts for each in (part, gap)])
        columns = Operand(data, scale).t()
    return Quantized(rows, columns)


def in_whole_tiles(counts: Counts) -> Counts:
    """The groups of `blockwise`'s transposes, which it fills up with zeros."""
    return tuple(count + -count % _TILE for count in counts)


def blockwise_weight(dtype: torch.dtype, w: Tensor, wanted: Wanted) -> Quantized:
    """A power of two for each 128 by 128 values, so both operands share their data."""
    height, width = w.shape[-2:]
    padding = 0, -width % _TILE, 0, -height % _TILE
    tiles = (pad(w, padding) if any(padding) else w).unflatten(-1, (-1, _TILE))
    tiles = tiles.unflatten(-3, (-1, _TILE))
    exponent = plain.exponents(_largest(tiles, (-3, -1)), dtype)
    # bf16 holds every such factor, and so the product, exactly.
    factor = plain.inverse(exponent).to(w.dtype if w.dtype == torch.bfloat16 else torch.float32)
    in_range = (tiles * factor[..., None, :, None]).flatten(-4, -3).flatten(-2)
    flat = in_range[..., :height, :width].reshape(-1, width).contiguous()
    ones = w.new_ones(1, dtype=torch.float32)
    data = quantizers.scaled(flat, ones, dtype, (len(flat),))[0].view(w.shape)
    exponent = exponent.to(torch.uint8)
    rows = _as_mx(_repeated(exponent, -2, _TILE, height), -1, width)
    columns = _as_mx(_repeated(exponent, -1, _TILE, width), -2, height)
    return Quantized(Operand(data, rows), Operand(data, columns).t())


def _largest(x: Tensor, dims: tuple[int, int]) -> Tensor:
    """The largest magnitude. On an A5 this is one kernel, which only reads."""
    return torch.linalg.vector_norm(x, torch.inf, dims)


def _repeated(x: Tensor, dim: int, times: int, length: int) -> Tensor:
    dim %= x.dim()
    spread = x.unsqueeze(dim + 1).expand(*x.shape[: dim + 1], times, *x.shape[dim + 1 :])
    return spread.flatten(dim, dim + 1).narrow(dim, 0, length)


def _as_mx(exponents: Tensor, dim: int, length: int) -> Tensor:
    """From one exponent for each tile along `dim`, of so many values, to MX's pairs."""
    pairs = _repeated(exponents, dim, _TILE // PAIR, plain.pairs_in(length))
    return pairs[..., None].expand(*pairs.shape, 2).contiguous()


def tensorwise(dtype: torch.dtype, x: Tensor, wanted: Wanted) -> Quantized:
    """The scale brings the largest value of this very tensor to the top of the range."""
    flat, counts = _in_groups(x, wanted)
    ones = x.new_ones(len(counts), dtype=torch.float32)
    if wanted.counts is None:
        amax = _largest(x, (-2, -1)).view(-1).float()
    else:  # Only the quantizer finds the maxima of unequal groups in one launch.
        amax = quantizers.scaled(flat, ones, dtype, counts)[1].float()
    if wanted.group is not None:
        dist.all_reduce(amax, dist.ReduceOp.MAX, wanted.group)
    scale = scale_for(amax, torch.finfo(dtype).max, ones)
    return with_scale(dtype, x, wanted, scale, scale.reciprocal())[0]


def scale_for(amax: Tensor, largest: float, otherwise: Tensor) -> Tensor:
    # Not `largest / amax`, which multiplies by a rounded reciprocal.
    scale = torch.full_like(amax, largest).div_(amax).clamp_(max=_FLOAT32_MAX)
    return torch.where(amax.nan_to_num(0.0, 0.0) > 0, scale, otherwise)


def with_scale(
    dtype: torch.dtype, x: Tensor, wanted: Wanted, scale: Tensor, inverse: Tensor
) -> tuple[Quantized, Tensor]:
    """Also return each group's largest magnitude."""
    flat, counts = _in_groups(x, wanted)
    data, amax = quantizers.scaled(flat, scale, dtype, counts)
    operand = Operand(data.view(x.shape), inverse)
    return Quantized(operand, operand.t()), amax


def _in_groups(x: Tensor, wanted: Wanted) -> tuple[Tensor, Counts]:
    if x.dim() == 3:
        return x.flatten(0, 1), (x.shape[1],) * len(x)
    return x, wanted.counts or (len(x),)
