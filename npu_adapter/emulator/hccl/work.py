"""A collective under way. Its outputs hold NaN or -1 until someone waits for it."""

from __future__ import annotations

import threading
from collections.abc import Callable, Sequence
from datetime import timedelta
from typing import Any

import torch
from torch import Tensor

from npu_adapter.emulator import flights
from npu_adapter.emulator.hccl.wire import Posted
from npu_adapter.emulator.native import runtime

_SIGNED = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}

# In the order of their calls. Gloo drops a message whose request is freed, so these are kept.
unfinished: dict[Work, None] = {}


class Work:
    def __init__(
        self,
        posted: Posted,
        outputs: Sequence[Tensor],
        inputs: Sequence[Tensor] = (),
        *,
        group: Any,
        ordered: bool = True,
        convert: Callable[[Sequence[Tensor]], Sequence[Tensor]] = list,
    ) -> None:
        """A group's ``ordered`` works share a stream. ``convert`` turns buffers into outputs."""
        self.group, self.ordered = group, ordered
        self._flight = group.latest
        self._posted: Posted | None = posted
        self._convert = convert
        with torch._C._DisableTorchDispatch():
            # The caller may rebind .data; and a card keeps the inputs' memory until the end too.
            self._outputs = [tensor.data for tensor in outputs]
            self._inputs = [tensor.data for tensor in inputs]
        self._lock = threading.Lock()
        self._error: str | None = None
        unfinished[self] = None

    def poison(self) -> None:
        for tensor in self._outputs:
            host = runtime.on_host(tensor)
            (host if host.dtype == torch.bool else host.view(_SIGNED[host.itemsize])).fill_(-1)

    def writes(self, tensors: Sequence[Tensor]) -> bool:
        return any(overlap(output, tensor) for output in self._outputs for tensor in tensors)

    def result(self) -> list[Tensor]:
        return self._outputs

    def is_completed(self) -> bool:
        request = self._posted and self._posted.request
        # Gloo learns that a send or a receive is over only by waiting for it.
        if request and self.ordered and not request.is_completed():
            return False
        self._finish(timedelta(0))
        return True

    def wait(self, timeout: timedelta = timedelta(0)) -> None:
        if self.ordered and self in unfinished:
            for earlier in list(unfinished):
                if earlier is self:
                    break
                if earlier.ordered and earlier.group is self.group:
                    earlier._finish(timeout)
        self._finish(timeout)
        if self._error is not None:
            raise RuntimeError(self._error)

    def _finish(self, timeout: timedelta) -> None:
        flights.wait(self._flight)
        with self._lock, torch._C.DisableTorchFunction(), torch._C._DisableTorchDispatch():
            if self._posted is None:
                return
            try:
                if self._posted.request is not None:
                    with self.group.waiting(timeout) as limit:
                        self._posted.request.wait(limit)
                results = self._convert(self._posted.buffers)
                for output, result in zip(self._outputs, results, strict=False):
                    runtime.on_host(output).copy_(result.view(output.shape))
            except RuntimeError as error:
                self._error = f"An HCCL collective failed: {error}"
            finally:
                self._posted, self._inputs = None, []
                unfinished.pop(self, None)


class Batch:
    """Several works behind one handle."""

    def __init__(self, works: Sequence[Work | Batch]) -> None:
        self._works = works

    def result(self) -> list[Tensor]:
        return [tensor for work in self._works for tensor in work.result()]

    def is_completed(self) -> bool:
        return all(work.is_completed() for work in self._works)

    def wait(self, timeout: timedelta = timedelta(0)) -> None:
        for work in self._works:
            work.wait(timeout)


def finish_all() -> None:
    for work in list(unfinished):
        work.wait()
    flights.forget_all()


def overlap(first: Tensor, second: Tensor) -> bool:
    """Whether two dense tensors share bytes."""
    start = max(first.data_ptr(), second.data_ptr())
    return start < min(first.data_ptr() + first.nbytes, second.data_ptr() + second.nbytes)
