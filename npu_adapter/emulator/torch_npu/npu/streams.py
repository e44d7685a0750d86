"""Streams and events. csrc/streams.h says what they order."""

from __future__ import annotations

import time
from collections.abc import Sequence
from typing import Any, NoReturn

import torch

from npu_adapter.emulator import flights
from npu_adapter.emulator.release import IS_2_10

from ._device import _get_device_index
from ._graphs import not_emulated

__all__ = ["Event", "Stream", *([] if IS_2_10 else ["ExternalStream"])]


class Event(torch.Event):
    _time = 0.0
    _flights: Sequence[flights.Flight] = ()

    def __new__(
        cls, enable_timing: bool = False, blocking: bool = False, interprocess: bool = False
    ) -> Event:
        return super().__new__(cls, "npu", enable_timing=enable_timing, blocking=blocking)

    def elapsed_time(self, end_event: Any) -> float:
        # torch's own method takes no subclass as its argument.
        if not (self._time and end_event._time):
            raise RuntimeError("Both events must be recorded before calculating elapsed time.")
        return (end_event._time - self._time) * 1000

    def record(self, stream: Any = None) -> None:
        self._time = time.perf_counter()
        stream = torch.accelerator.current_stream() if stream is None else stream
        self._flights = flights.ahead_of(stream.stream_id)
        super().record(stream)

    def wait(self, stream: Any = None) -> None:
        stream = torch.accelerator.current_stream() if stream is None else stream
        flights.look()
        flights.order(stream.stream_id, self._flights)
        super().wait(stream)

    def synchronize(self) -> None:
        flights.look()
        flights.end(self._flights)
        super().synchronize()


class Stream(torch.Stream):
    def __new__(cls, device: Any = None, priority: int = 0, **kwargs: Any) -> Stream:
        if kwargs:
            return super().__new__(cls, **kwargs)
        index = _get_device_index(device, optional=True)
        return super().__new__(cls, torch.device("npu", index), priority=priority)

    @staticmethod
    def priority_range() -> NoReturn:
        raise RuntimeError("NPU does not support Stream.priority_range() currently.")

    @property
    def npu_stream(self) -> int:
        return self.stream_id

    def record_event(self, event: Any = None) -> Any:
        event = Event() if event is None else event
        event.record(self)
        return event

    def synchronize(self) -> None:
        flights.look()
        flights.end(flights.ahead_of(self.stream_id))
        super().synchronize()

    def wait_event(self, event: Any) -> None:
        event.wait(self)

    def wait_stream(self, stream: Any) -> None:
        self.wait_event(stream.record_event())


class ExternalStream(Stream):
    def __new__(cls, stream_ptr: int, device: Any = None, **kwargs: Any) -> ExternalStream:
        not_emulated("streams made by other libraries")
