"""Brings pieces of host tensors to the NPU and back, while the NPU works on their neighbours."""

from __future__ import annotations

import contextlib
from collections import deque
from collections.abc import Iterator, Mapping
from typing import Any

import torch
import torch_npu
from torch import Tensor

#: One piece arrives, one is worked on, and one leaves.
DEPTH = 3


class Staging:
    """The pieces share a few buffers. The host runs far ahead of the NPU, so with memory of its
    own for each piece, the allocator would hold all of them at once."""

    def __init__(self) -> None:
        self._up, self._down = torch_npu.npu.Stream(), torch_npu.npu.Stream()
        self._slots: deque[tuple[dict[str, Tensor], Any]] = deque()

    @contextlib.contextmanager
    def in_use(self, sizes: Mapping[str, int]) -> Iterator[None]:
        """Hold buffers for pieces of these names, each of at most so many bytes."""
        current = torch_npu.npu.current_stream()
        for _ in range(DEPTH):
            buffers = {k: torch.empty(n, dtype=torch.uint8, device="npu") for k, n in sizes.items()}
            self._slots.append((buffers, None))
        self._up.wait_stream(current)
        try:
            yield
        finally:
            current.wait_stream(self._down)
            self._slots.clear()

    @contextlib.contextmanager
    def on_device(self, pieces: Mapping[str, Tensor]) -> Iterator[dict[str, Tensor]]:
        """Yield a copy of each piece, and write it back afterwards. The host does not wait."""
        current = torch_npu.npu.current_stream()
        buffers, emptied = self._slots.popleft()
        copies = {k: buffers[k][: piece.nbytes].view(piece.dtype) for k, piece in pieces.items()}
        if emptied is not None:
            self._up.wait_event(emptied)
        with torch_npu.npu.stream(self._up):
            for name, piece in pieces.items():
                copies[name].copy_(piece, non_blocking=True)
        current.wait_stream(self._up)
        yield copies
        self._down.wait_stream(current)
        with torch_npu.npu.stream(self._down):
            for name, piece in pieces.items():
                piece.copy_(copies[name], non_blocking=True)
        self._slots.append((buffers, self._down.record_event()))

    def wait(self) -> None:
        """Before the host itself reads or writes the tensors."""
        self._down.synchronize()
