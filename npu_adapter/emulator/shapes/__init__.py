"""Runs one rank of a large job on shapes alone: large tensors have addresses, but no values."""

from __future__ import annotations

from collections.abc import Callable

from npu_adapter.emulator.native import runtime
from npu_adapter.emulator.operators import tp_overlap
from npu_adapter.emulator.shapes import peers
from npu_adapter.emulator.shapes.host import UnwrittenHostMemory
from npu_adapter.emulator.shapes.kernels import Kernels
from npu_adapter.emulator.shapes.peers import Collective, Tape
from npu_adapter.emulator.shapes.values import write
from npu_adapter.emulator.shapes.work import Work

__all__ = [
    "WITH_COLLECTIVE",
    "Collective",
    "Tape",
    "UnwrittenHostMemory",
    "Work",
    "held_bytes",
    "start",
    "write",
]

held_bytes = runtime.held_bytes
#: The operators that start a collective and wait for it themselves.
WITH_COLLECTIVE = frozenset(name.partition("::")[2] for name in tp_overlap.KINDS)


def start(
    rank: int = 0,
    ranks: int = 1,
    tape: Tape | None = None,
    on_launch: Callable[[Work], None] = lambda work: None,
    on_collective: peers.Observer = lambda collective: lambda: None,
) -> None:
    """Call it on the running emulator, before the first tensor or group. There is no way back."""
    runtime.use_shapes_alone(Kernels(on_launch))
    peers.install(rank, ranks, {} if tape is None else tape, on_collective)
