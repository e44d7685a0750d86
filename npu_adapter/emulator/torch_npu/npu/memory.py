"""Memory statistics. Nothing is cached, so reserved memory equals allocated memory."""

from __future__ import annotations

from collections import OrderedDict
from collections.abc import Iterator
from typing import Any, NoReturn

import torch

from ._device import _get_device_index, is_initialized
from ._graphs import not_emulated

__all__ = [
    "MemPool",
    "empty_cache",
    "max_memory_allocated",
    "max_memory_reserved",
    "memory_allocated",
    "memory_reserved",
    "memory_snapshot",
    "memory_stats",
    "memory_summary",
    "reset_accumulated_memory_stats",
    "reset_max_memory_allocated",
    "reset_peak_memory_stats",
    "use_mem_pool",
]


def empty_cache() -> None:
    """There is no cache."""


def _set_allocator_settings(settings: str) -> None:
    """There is no cache to tune."""


def memory_stats(device: Any = None) -> OrderedDict[str, Any]:
    if not is_initialized():
        return OrderedDict()
    nested = torch._C._accelerator_getDeviceStats(_get_device_index(device, optional=True))
    return OrderedDict(sorted(_flattened("", nested)))


def _flattened(prefix: str, nested: dict) -> Iterator[tuple[str, Any]]:
    for name, value in nested.items():
        if isinstance(value, dict):
            yield from _flattened(f"{prefix}{name}.", value)
        else:
            yield f"{prefix}{name}", value


def memory_allocated(device: Any = None) -> int:
    return memory_stats(device).get("allocated_bytes.all.current", 0)


def max_memory_allocated(device: Any = None) -> int:
    return memory_stats(device).get("allocated_bytes.all.peak", 0)


def memory_reserved(device: Any = None) -> int:
    return memory_stats(device).get("reserved_bytes.all.current", 0)


def max_memory_reserved(device: Any = None) -> int:
    return memory_stats(device).get("reserved_bytes.all.peak", 0)


def memory_summary(device: Any = None, abbreviated: bool = False) -> str:
    return f"{memory_allocated(device)} bytes allocated, {max_memory_allocated(device)} at the peak"


def reset_peak_memory_stats(device: Any = None) -> None:
    torch._C._accelerator_resetPeakStats(_get_device_index(device, optional=True))


def reset_max_memory_allocated(device: Any = None) -> None:
    reset_peak_memory_stats(device)


def reset_accumulated_memory_stats(device: Any = None) -> None:
    torch._C._accelerator_resetAccumulatedStats(_get_device_index(device, optional=True))


def memory_snapshot(*args: Any, **kwargs: Any) -> NoReturn:
    not_emulated("memory history")


_snapshot = _dump_snapshot = _record_memory_history = memory_snapshot


class MemPool:
    def __init__(self, *args: Any, **kwargs: Any) -> None:
        not_emulated("memory pools")


def use_mem_pool(pool: MemPool, device: Any = None) -> NoReturn:
    not_emulated("memory pools")
