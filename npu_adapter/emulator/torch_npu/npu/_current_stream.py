"""Which stream is current."""

from __future__ import annotations

from typing import Any

import torch

from npu_adapter.emulator import flights
from npu_adapter.emulator.native import runtime

from ._device import _get_device_index, current_device
from .streams import Stream

__all__ = ["StreamContext", "current_stream", "default_stream", "set_stream", "stream"]


def _stream_like(model: torch.Stream, stream_id: int) -> Stream:
    return Stream(
        stream_id=stream_id, device_index=model.device_index, device_type=model.device_type
    )


def current_stream(device: Any = None) -> Stream:
    current = torch.accelerator.current_stream(_get_device_index(device, optional=True))
    return _stream_like(current, current.stream_id)


def default_stream(device: Any = None) -> Stream:
    return _stream_like(current_stream(device), 0)


def set_stream(stream: Stream | None) -> None:
    if stream is not None:
        flights.look()
        torch.accelerator.set_stream(stream)


class StreamContext:
    def __init__(self, stream_ctx: Stream | None) -> None:
        self.stream = stream_ctx
        self.idx = current_device()

    def __enter__(self) -> None:
        if self.stream is not None:
            self._before = runtime.current_device(), current_stream(self.stream.device)
            set_stream(self.stream)

    def __exit__(self, *args: object) -> None:
        if self.stream is not None:
            index, stream = self._before
            set_stream(stream)
            runtime.set_device(index)


def stream(stream: Stream | None) -> StreamContext:
    return StreamContext(stream)
