"""Which collectives have a matmul launched between their start and the wait that it depends on.

A wait orders only the stream that calls it. Other streams learn of it through events, and all of
them once the host has waited for such a stream. Matmuls that were launched before a collective are
not counted, although a card may still be running them.
"""

from __future__ import annotations

import re
import threading
from collections.abc import Iterable
from dataclasses import dataclass, field

import torch

from npu_adapter.emulator.accounting import record_overlap
from npu_adapter.emulator.native import runtime

_MATMUL = re.compile(r"aten::(add|b|badd)?mm_?$|npu::.*(matmul|_mm)")
_DEFAULT_STREAM = 0


@dataclass(eq=False)
class Flight:
    """A collective that has met no matmul yet. Those of one `queue` end in order."""

    kind: str
    size: int
    queue: object | None
    #: The streams whose next kernel runs only after it.
    behind: set[int] = field(default_factory=set)


_lock = threading.RLock()
_flights: list[Flight] = []
_seen = [0, 0]


def start(kind: str, size: int, queue: object | None) -> Flight:
    with _lock:
        if _flights:
            look()
        else:
            _seen[:] = _totals()
        _flights.append(Flight(kind, size, queue))
        return _flights[-1]


def look() -> None:
    """Account for what the current stream has done since the last look."""
    with _lock:
        if not _flights:
            return
        (matmuls, syncs), (new_matmuls, new_syncs) = _seen, _totals()
        _seen[:] = new_matmuls, new_syncs
        stream = _current_stream()
        # Which came first is not known, so the host's wait is taken to.
        if new_syncs != syncs:
            end(ahead_of(stream))
        if new_matmuls > matmuls:
            covered = [flight for flight in _flights if stream not in flight.behind]
            for flight in covered:
                record_overlap(flight.kind, flight.size)
            # Whatever follows a matmul of the default stream is taken to depend on it.
            end(_flights if stream == _DEFAULT_STREAM else covered)


def wait(flight: Flight | None) -> None:
    """The current stream waits for it."""
    with _lock:
        look()
        if flight in _flights:
            queued = _flights[: _flights.index(flight)] if flight.queue is not None else []
            order(_current_stream(), [flight, *(f for f in queued if f.queue is flight.queue)])


def ahead_of(stream: int) -> list[Flight]:
    with _lock:
        return [flight for flight in _flights if stream in flight.behind]


def order(stream: int, flights: Iterable[Flight]) -> None:
    for flight in flights:
        flight.behind.add(stream)


def end(flights: Iterable[Flight]) -> None:
    ended = set(flights)
    with _lock:
        _flights[:] = [flight for flight in _flights if flight not in ended]


def forget_all() -> None:
    with _lock:
        _flights.clear()


def _totals() -> tuple[int, int]:
    launches = runtime.launches.read()
    matmuls = sum(count for name, count in launches.items() if _MATMUL.match(name))
    return matmuls, sum(runtime.syncs.read().values())


def _current_stream() -> int:
    return torch.accelerator.current_stream().stream_id
