"""Which parts of a tensor are checked: both ends, and fixed places between them.

They are copied from views, so no index is uploaded and no strided tensor is made dense.
"""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torch import Tensor

Runs = Sequence[slice]

# Unevenly spaced, so that they do not all fall on the same place in a kernel's tiles.
_PLACES = (0, 0.171, 0.382, 0.618, 0.854, 1)
#: The most elements of a temporary. A longer sum is taken in parts.
PART = 2**21


def runs(size: int, length: int = 4) -> Runs:
    """Six runs of that length, or everything if that is little more."""
    if size <= 8 * length:
        return [slice(0, size)]
    starts = (round(place * (size - length)) for place in _PLACES)
    return [slice(start, start + length) for start in starts]


def parts(size: int, others: int) -> Runs:
    """All of a dimension, whose every index stands for `others` elements."""
    step = max(1, PART // others)
    return [slice(start, min(start + step, size)) for start in range(0, size, step)]


def take(tensor: Tensor, dim: int, chosen: Runs | None = None) -> Tensor:
    """It may be a view."""
    chosen = runs(tensor.shape[dim]) if chosen is None else chosen
    pieces = [tensor.narrow(dim, run.start, run.stop - run.start) for run in chosen]
    return pieces[0] if len(pieces) == 1 else torch.cat(pieces, dim)


def rows(tensor: Tensor) -> Tensor:
    """Whole rows along the last dimension, the same ones for any strides."""
    leading = tensor.shape[:-1]
    chosen = runs(leading.numel())
    if tensor.is_contiguous() or len(chosen) == 1:
        return take(tensor.reshape(-1, tensor.shape[-1]), 0, chosen)
    indices = (index for run in chosen for index in range(run.start, run.stop))
    return torch.stack([tensor[_unravel(index, leading)] for index in indices])


def elements(tensor: Tensor) -> Tensor:
    """Runs of the flattened tensor, for an operator that treats each element by itself."""
    chosen = runs(tensor.numel(), 256)
    if tensor.is_contiguous() or tensor.numel() <= PART:
        return take(tensor.reshape(-1), 0, chosen)
    return torch.cat([_flat_run(tensor, run.start, run.stop) for run in chosen])


def _flat_run(tensor: Tensor, start: int, stop: int) -> Tensor:
    """``tensor.flatten()[start:stop]``, without a dense copy of it all."""
    each = tensor[0].numel()
    first, last = start // each, (stop - 1) // each
    if each <= PART:
        return tensor[first : last + 1].flatten()[start - first * each : stop - first * each]
    spans = [(i, max(start - i * each, 0), min(stop - i * each, each)) for i in {first, last}]
    return torch.cat([_flat_run(tensor[i], low, high) for i, low, high in sorted(spans)])


def notable(sizes: Sequence[int]) -> list[int]:
    """Of experts, sequences or tensors: the first, last and largest that are not empty."""
    used = [index for index, size in enumerate(sizes) if size]
    return sorted({used[0], used[-1], max(used, key=sizes.__getitem__)})


def _unravel(index: int, shape: Sequence[int]) -> tuple[int, ...]:
    place = []
    for size in reversed(shape):
        index, own = divmod(index, size)
        place.append(own)
    return tuple(reversed(place))
