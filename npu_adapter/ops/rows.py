"""Reads and writes spans of a tensor's rows."""

from __future__ import annotations

from collections.abc import Sequence
from itertools import accumulate, pairwise

import torch
from torch import Tensor


class Rows:
    """Some rows of a tensor: a view where they are adjacent, and an index otherwise."""

    def __init__(self, spans: Sequence[range], device: torch.device) -> None:
        self.ends = tuple(accumulate(map(len, spans)))
        self._spans = tuple(spans)
        self._whole = slice(spans[0].start, spans[-1].stop)
        self._index = None
        if any(first.stop != second.start for first, second in pairwise(spans)):
            with torch.inference_mode(False):
                rows = [torch.arange(span.start, span.stop, device="cpu") for span in spans]
                self._index = torch.cat(rows).to(device)

    def is_same(self, other: Rows) -> bool:
        if self._index is None and other._index is None:
            return self._whole == other._whole
        return self._spans == other._spans

    def take(self, tensor: Tensor) -> Tensor:
        return tensor[self._whole] if self._index is None else tensor.index_select(0, self._index)

    def put(self, tensor: Tensor, values: Tensor) -> None:
        if self._index is None:
            tensor[self._whole].copy_(values)
        else:
            tensor.index_copy_(0, self._index, values)

    def add(self, tensor: Tensor, values: Tensor) -> None:
        if self._index is None:
            tensor[self._whole].add_(values)
        else:
            tensor.index_add_(0, self._index, values.to(tensor.dtype))
