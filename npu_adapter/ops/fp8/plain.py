"""FP8's formats in plain torch: the kernels' fallback, and the guard's reference."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from itertools import accumulate
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

#: The values that share an MX scale. Two neighbouring scales are stored as a pair.
BLOCK, PAIR = 32, 64
_MANTISSA = 2**23

Counts = tuple[int, ...]


class Operand(NamedTuple):
    """A matrix in FP8, or one for each expert, that is summed over its last dimension.

    Attributes:
        scale: What turns `data` back into values. Either exponents, ``[..., rows, pairs, 2]``
            in uint8, or one float32 for each group.
    """

    data: Tensor
    scale: Tensor

    @property
    def is_mx(self) -> bool:
        return self.scale.dtype == torch.uint8

    def t(self) -> Operand:
        """The kernels want a matrix and its exponents transposed together, as views."""
        return Operand(self.data.mT, self.scale.transpose(-3, -2) if self.is_mx else self.scale)

    def rows(self, rows: slice, group: int = 0) -> Operand:
        return Operand(self.data[rows], self.scale[rows if self.is_mx else slice(group, group + 1)])

    def of_expert(self, expert: int) -> Operand:
        return Operand(self.data[expert], self.scale[expert])

    def inner(self, part: slice, group: int) -> Operand:
        """One group of those that split the last dimension. Its blocks begin anew."""
        if not self.is_mx:
            return Operand(self.data[:, part], self.scale[group])
        first = part.start // PAIR + group
        pairs = slice(first, first + pairs_in(part.stop - part.start))
        return Operand(self.data[:, part], self.scale[:, pairs])

    def values(self) -> Tensor:
        if not self.is_mx:
            return self.data.float() * self.scale
        # The lowest exponent stands for a subnormal number, and the highest for NaN.
        exponent = self.scale.flatten(-2).int()
        bits = (exponent * _MANTISSA).clamp(min=_MANTISSA // 2)
        factor = bits.view(torch.float32).masked_fill(exponent == 255, torch.nan)
        each = factor[..., None].expand(*factor.shape, BLOCK).flatten(-2)
        return self.data.float() * each[..., : self.data.shape[-1]]


def pairs_in(length: int) -> int:
    return -(-length // PAIR)


def spans(counts: Sequence[int]) -> Iterator[slice]:
    return (slice(end - count, end) for count, end in zip(counts, accumulate(counts), strict=True))


def saturated(values: Tensor, dtype: torch.dtype) -> Tensor:
    largest = torch.finfo(dtype).max
    return values.clamp(-largest, largest).to(dtype)


def exponents(amax: Tensor, dtype: torch.dtype) -> Tensor:
    """The biased exponent of the least power of two that brings `amax` into range, in int32."""
    bits = (amax.float() * (1 / torch.finfo(dtype).max)).view(torch.int32)
    rounded_up = ((bits + (_MANTISSA - 1)) >> 23).masked_fill(bits <= _MANTISSA // 2, 0)
    return torch.where(amax < torch.inf, rounded_up, 255)


def inverse(exponent: Tensor) -> Tensor:
    return ((254 - exponent) * _MANTISSA).view(torch.float32)


def in_blocks(x: Tensor, dtype: torch.dtype, axis: int, block: int) -> tuple[Tensor, Tensor]:
    """As ``npu_dynamic_mx_quant``. `axis` is -1 or -2."""
    x = x.mT if axis == -2 else x
    length = x.shape[-1]
    blocks = pad(x.float(), (0, -length % (2 * block))).unflatten(-1, (-1, 2, block))
    exponent = exponents(blocks.abs().amax(-1), dtype)
    scaled = (blocks * inverse(exponent)[..., None]).flatten(-3)[..., :length]
    if axis == -2:
        scaled, exponent = scaled.mT, exponent.transpose(-3, -2)
    # torch_npu tells a transpose by its strides, even those of a dimension of 1.
    data, scale = saturated(scaled.flatten(), dtype), exponent.flatten().to(torch.uint8)
    return data.view(scaled.shape), scale.view(exponent.shape)


def in_grouped_blocks(x: Tensor, dtype: torch.dtype, counts: Counts) -> tuple[Tensor, Tensor]:
    """As ``npu_grouped_dynamic_mx_quant``."""
    data = x.new_empty(x.shape, dtype=dtype)
    scale = x.new_zeros(len(x) // PAIR + len(counts), x.shape[1], 2, dtype=torch.uint8)
    for group, rows in enumerate(spans(counts)):
        if counts[group]:
            data[rows], own = in_blocks(x[rows], dtype, -2, BLOCK)
            scale[rows.start // PAIR + group :][: len(own)] = own
    return data, scale


def scaled(x: Tensor, scale: Tensor, dtype: torch.dtype, counts: Counts) -> tuple[Tensor, Tensor]:
    """As ``npu_quant_max``. No group is empty."""
    data, parts = x.new_empty(x.shape, dtype=dtype), x.split(counts)
    for rows, part, factor in zip(spans(counts), parts, scale.unbind(), strict=True):
        data[rows] = saturated(part.float() * factor, dtype)
    return data, torch.stack([part.abs().amax() for part in parts])


def factors(
    a: Operand, b: Operand, counts: Counts | None
) -> Iterator[tuple[int, slice | int, Operand, Operand]]:
    """Each group, its place in the result of ``a @ b.mT``, and its two operands.

    With one `b` for each group, the groups split the rows of `a`. Else they split the sum.
    """
    if counts is None:
        yield 0, slice(None), a, b
    for group, part in enumerate(spans(counts or ())):
        if b.data.dim() == 3:
            yield group, part, a.rows(part, group), b.of_expert(group)
        else:
            yield group, group, a.inner(part, group), b.inner(part, group)


def product(a: Operand, b: Operand, dtype: torch.dtype, counts: Counts | None = None) -> Tensor:
    each = [(x.values() @ y.values().t()).to(dtype) for *_, x, y in factors(a, b, counts)]
    if counts is None:
        return each[0]
    return torch.cat(each) if b.data.dim() == 3 else torch.stack(each)
