"""How far a right kernel can be from plain torch in fp32, by the number formats alone."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import torch
from torch import Tensor

#: The error of a long sum in fp32, as a share of its terms' magnitudes: 1024 roundings.
ACCUMULATION = 2.0**-14
# CANN may multiply fp32 as HF32, and approximates exp. So fp32 is held to fp16's precision.
_FINEST = 2.0**-10
# The squares of smaller numbers underflow in fp32, and the limits are made of squares.
_SMALLEST = 2.0**-60
# A check proves a kernel only if it would have shown an error of this share.
_MUST_SHOW = 0.05


def tolerance(dtype: torch.dtype) -> float:
    """Four roundings, as a share of the value."""
    return 2 * max(torch.finfo(dtype).eps, _FINEST)


def subnormal_step(dtype: torch.dtype) -> float:
    return max(torch.finfo(dtype).tiny * torch.finfo(dtype).eps, _SMALLEST)


class Comparison(NamedTuple):
    """Samples of a kernel's result, and what plain torch gives there.

    Attributes:
        name: Which result. Comparisons of one name are judged as one.
        slack: The error that the terms of `wanted` allow, beyond its own rounding to `dtype`.
        dtype: The format of the result, if `found` no longer has it. Integers must be equal.
        may_be_zero: The call can prove the kernel even if this holds only zeros.
    """

    name: str
    found: Tensor
    wanted: Tensor
    slack: Tensor | None = None
    dtype: torch.dtype | None = None
    may_be_zero: bool = False


class Finding(NamedTuple):
    fault: str | None
    is_proof: bool


class Sum:
    """A sum in fp32, taken in parts, with the error that a kernel working in `dtype` may have.

    Roundings of single terms are independent, so they grow as the root of the terms' squares.
    """

    def __init__(self, dtype: torch.dtype) -> None:
        self.dtype = dtype
        self._parts: list[Any] = []

    def add_terms(self, terms: Tensor) -> None:
        """Sum over all dimensions but the last."""
        terms = terms.reshape(-1, terms.shape[-1])
        self._add(terms.sum(0), terms.square().sum(0), terms.abs().sum(0) * ACCUMULATION)

    def add_product(self, a: Tensor, b: Tensor, rough: Tensor | None = None) -> None:
        """``a @ b``. If the kernel computes `a` itself, `rough` is the size of what it rounds."""
        a, b = a.float(), b.float()
        if rough is None:
            rough = a.abs()
            certain = rough * ACCUMULATION
        else:
            # In `dtype` it may underflow, or overflow.
            certain = rough * ACCUMULATION + rough.clamp(max=subnormal_step(self.dtype))
            rough = rough.masked_fill(rough > torch.finfo(self.dtype).max, torch.inf)
        self._add(a @ b, rough.square() @ b.square(), certain @ b.abs())

    def _add(self, *parts: Tensor) -> None:
        self._parts = [a + b for a, b in zip(self._parts, parts, strict=False)] or list(parts)

    @property
    def value(self) -> Tensor:
        return self._parts[0]

    @property
    def root_of_squares(self) -> Tensor:
        return self._parts[1].sqrt()

    def slack(self, repeats: bool = False) -> Tensor:
        """With `repeats`, equal tokens may round alike, which shows in the size of a whole row."""
        size = self.root_of_squares
        if repeats:
            size = size + self.value.square().mean(-1, keepdim=True).sqrt()
        return size * tolerance(self.dtype) + self._parts[2]


def compare_all(comparisons: Iterable[Comparison]) -> Callable[[], Finding]:
    """Launch the work. The function that is returned waits for the device, once if all is right."""
    by_name = defaultdict(list)
    for comparison in comparisons:
        by_name[comparison.name].append(comparison)
    measured = [_measure(alike) for alike in by_name.values()]
    flags = torch.stack([flag for each in measured for flag in each.flags]).view(-1, 3)

    def read() -> Finding:
        is_wrong, has_signal, is_sharp = zip(*flags.tolist(), strict=True)
        for name, each, wrong in zip(by_name, measured, is_wrong, strict=True):
            if wrong:
                return Finding(each.describe(name), is_proof=False)
        excused = (alike[0].may_be_zero for alike in by_name.values())
        return Finding(None, any(is_sharp) and all(map(max, has_signal, excused)))

    return read


class _Measured(NamedTuple):
    found: Tensor
    wanted: Tensor
    limit: Tensor
    wrong: Tensor
    flags: tuple[Tensor, Tensor, Tensor]

    def describe(self, name: str) -> str:
        found, wanted, limit = (values.cpu()[self.wrong.cpu()] for values in self[:3])
        worst = ((found - wanted).abs() / limit).argmax()
        return (
            f"{len(found)} of {len(self.found)} samples of {name} are wrong, such as "
            f"{found[worst]:.6g} for {wanted[worst]:.6g} +- {limit[worst]:.2g}"
        )


def _measure(alike: list[Comparison]) -> _Measured:
    dtype = alike[0].dtype or alike[0].found.dtype
    found, wanted = _joined([c.found for c in alike]), _joined([c.wanted for c in alike])
    size = wanted.abs()
    if dtype.is_floating_point:
        floor = 4 * subnormal_step(dtype)
        limit = size * tolerance(dtype) + floor
        if alike[0].slack is not None:
            slacks = [c.slack.expand_as(c.wanted) for c in alike if c.slack is not None]
            limit = limit + _joined(slacks)
        # Not where plain torch has inf or NaN, or where the terms may overflow in `dtype`.
        is_judged = limit < torch.finfo(dtype).max * tolerance(dtype)
    else:
        floor, limit, is_judged = 0, torch.zeros_like(size), size >= 0
    wrong = is_judged & ~((found - wanted).abs() <= limit)
    signal = torch.where(is_judged, size * _MUST_SHOW, 0.0)
    flags = wrong.any(), (signal > floor).any(), (signal > limit).any()
    return _Measured(found, wanted, limit, wrong, flags)


def _joined(tensors: list[Tensor]) -> Tensor:
    flat = [tensor.reshape(-1) for tensor in tensors]
    return (flat[0] if len(flat) == 1 else torch.cat(flat)).float()
