"""What this process has asked of the emulated device. Counts carry over to a card; times do not."""

from __future__ import annotations

import sys
import threading
from collections import Counter
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from npu_adapter.errors import AdapterError


class Traffic(NamedTuple):
    """Calls of one kind of collective, and the bytes of its larger side (input or output)."""

    calls: int
    bytes: int


@dataclass(frozen=True)
class Usage:
    """Totals since the last ``reset_usage()``, for all threads of this process."""

    launches: Counter[str]
    """Kernels by operator name. A fused operator counts once; views and allocations do not."""
    syncs: Counter[str]
    """The host's waits for the device, by cause: ``item``, ``copy_to_host``, ``nonzero``, ..."""
    collectives: dict[str, Traffic]
    """By kind: ``all_reduce``, ``all_gather``, ``send``, ... Groups of one rank are left out."""
    peak_memory: int
    """The most bytes that tensors held on one device, whatever statistics the script reset."""
    ai_cpu: Counter[str] = field(default_factory=Counter)
    """Those of the launches that a card runs on its slow AI CPU, such as a sort of integers."""
    overlapped: dict[str, Traffic] = field(default_factory=dict)
    """Those of the collectives under which a matmul was launched, or that a matmul kernel holds."""


_lock = threading.Lock()
_collectives: dict[str, Traffic] = {}
_overlapped: dict[str, Traffic] = {}


def usage() -> Usage:
    runtime = _runtime()
    from npu_adapter.emulator import flights

    flights.look()
    with _lock:
        collectives, overlapped = dict(_collectives), dict(_overlapped)
    return Usage(
        launches=_by_short_name(runtime.launches.read()),
        syncs=_by_short_name(runtime.syncs.read()),
        collectives=collectives,
        peak_memory=runtime.usage_peak(reset=False),
        ai_cpu=_by_short_name(runtime.ai_cpu.read()),
        overlapped=overlapped,
    )


def reset_usage() -> None:
    """Zero the counts, and lower the peak to the memory that is held now."""
    runtime = _runtime()
    from npu_adapter.emulator import flights

    flights.forget_all()
    runtime.launches.reset()
    runtime.syncs.reset()
    runtime.ai_cpu.reset()
    with _lock:
        _collectives.clear()
        _overlapped.clear()
    runtime.usage_peak(reset=True)
    if runtime.in_use():
        sys.modules["torch_npu"].npu.reset_peak_memory_stats()


def record_collective(kind: str, size: int) -> None:
    _add(_collectives, kind, size)


def record_overlap(kind: str, size: int) -> None:
    _add(_overlapped, kind, size)


def _add(table: dict[str, Traffic], kind: str, size: int) -> None:
    with _lock:
        calls, total = table.get(kind, (0, 0))
        table[kind] = Traffic(calls + 1, total + size)


def _runtime() -> Any:
    from npu_adapter import emulator

    if not emulator.is_running():
        raise AdapterError("only the emulator counts usage. Run with NPU_ADAPTER_EMULATE=1.")
    from npu_adapter.emulator.native import runtime

    return runtime


def _by_short_name(counts: dict[str, int]) -> Counter[str]:
    totals: Counter[str] = Counter()
    for name, count in counts.items():
        totals[name.rpartition("::")[2].replace("_local_scalar_dense", "item")] += count
    return totals
