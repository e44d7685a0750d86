"""fp32 optimizer state that is kept in 16 bits."""

from __future__ import annotations

from collections.abc import Iterator

import torch
from torch import Tensor

#: So many values in fp16 share a scale.
BLOCK = 512

_EXPONENT = 0x7F800000
_FP16 = torch.finfo(torch.float16)
_FOLD = -(2.0**29)
_GOLDEN_RATIO = (5**0.5 - 1) / 2
_THRESHOLDS = 4096


def join(weight: Tensor, remainder: Tensor) -> Tensor:
    """Return the fp32 master of a bf16 weight, which lies `remainder` fp32 steps from it."""
    master, steps = weight.float(), remainder.int()
    # A weight may have been set to zero since, and the bits below zero's are those of NaN.
    steps.masked_fill_((steps < 0).logical_and_(master == 0), 0)
    master.view(torch.int32).add_(steps)
    return master


def split(master: Tensor, weight: Tensor, remainder: Tensor) -> None:
    """Write the weight, rounded to nearest even as ever, and the remainder. Spoils `master`.

    A tie that rounds down leaves 32768, one more than int16 holds. That master loses its last bit.
    """
    weight.copy_(master)
    steps = master.view(torch.int32).sub_(weight.float().view(torch.int32))
    remainder.copy_(steps.clamp_(-32768, 32767))


def widen(stored: Tensor, scales: Tensor | None, *, unsigned: bool = False) -> Tensor:
    """Return the values in fp32. Those that are stored so are not copied."""
    values = stored.float()
    if scales is not None:
        if unsigned:
            values = torch.where(values < 0, values * (1 / _FOLD), values)
        for rows, scale in _blocks(values, scales):
            rows.mul_(scale)
    return values


def narrow(
    values: Tensor,
    stored: Tensor,
    scales: Tensor | None,
    *,
    unsigned: bool = False,
    step: int | None = None,
) -> None:
    """The reverse of `widen`. Spoils `values`.

    Args:
        scales: For fp16, in which small gradients underflow: a power of two for each `BLOCK`.
        unsigned: The values are squares, and span twice as many binades. In fp16 the sign bit
            then marks a second, lower range.
        step: The optimizer's step that made the values. Without one they round to nearest, and
            what was widened comes back the same.
    """
    if scales is not None:
        # After a step, the largest value needs room to round up.
        top = 2.0**15 if step is None else 2.0**14
        for rows, scale in _blocks(values, scales):
            largest = rows.abs().amax(1, keepdim=True).clamp_(min=2.0**-100)
            torch.mul(_binade(largest), 1 / top, out=scale)
            rows.div_(scale)
        if unsigned:
            values = torch.where(values < _FP16.tiny, values * _FOLD, values)
        if step is None:
            values.clamp_(-_FP16.max, _FP16.max)
    if values is not stored:
        stored.copy_(values if step is None else _dithered(values, stored.dtype, step))


def _dithered(values: Tensor, dtype: torch.dtype, step: int) -> Tensor:
    """Round to `dtype` without bias over the steps.

    To nearest, a change of less than half the spacing is lost at every step, as a moment's decay
    by 0.999 is in bf16. So the threshold moves, by the golden ratio, which covers its range most
    evenly. It follows from the step alone: replicas and resumed jobs round alike.
    """
    info = torch.finfo(dtype)
    # The lower limit also keeps the spacing out of fp32's subnormals, which a chip may flush.
    spacing = _binade(values).clamp_(max(info.tiny, 2.0**-100), 2.0**127).mul_(info.eps)
    place = (0.5 + (step - 1) * _GOLDEN_RATIO) % 1
    # In few enough bits that the sum is exact for a value that needs no rounding.
    threshold = (int(place * _THRESHOLDS) + 0.5) / _THRESHOLDS
    return values.div_(spacing).add_(threshold).floor_().mul_(spacing)


def _binade(values: Tensor) -> Tensor:
    """The greatest power of two that each value's magnitude reaches."""
    return values.view(torch.int32).bitwise_and(_EXPONENT).view(torch.float32)


def _blocks(values: Tensor, scales: Tensor) -> Iterator[tuple[Tensor, Tensor]]:
    """The whole blocks as rows, and then a shorter last one, each with a column of scales."""
    count, rest = divmod(len(values), BLOCK)
    if count:
        yield values[: count * BLOCK].view(count, BLOCK), scales[:count, None]
    if rest:
        yield values[None, -rest:], scales[count:, None]
