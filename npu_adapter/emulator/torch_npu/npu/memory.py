"""Memory statistics. Nothing is cached, so reserved memory equals allocated memory."""

from __future__ import annotations

import gc
import pickle
import sys
from collections import OrderedDict
from collections.abc import Iterator
from typing import Any, NoReturn

import torch
from torch import Tensor, nn

from ._device import _get_device_index, device_count, is_initialized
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


def memory_snapshot(*args: Any, **kwargs: Any) -> list[dict[str, Any]]:
    """A segment for each storage that Python can reach. Autograd's own are left out."""
    tensors = (value for value in gc.get_objects() if type(value) in (Tensor, nn.Parameter))
    storages = [tensor.untyped_storage() for tensor in tensors if tensor.device.type == "npu"]
    found = {(s.device.index, s.data_ptr()): s.nbytes() for s in storages if s.nbytes()}
    return [_segment(*place, size) for place, size in sorted(found.items())]


def _segment(device: int, address: int, size: int) -> dict[str, Any]:
    block = {"address": address, "size": size, "requested_size": size, "state": "active_allocated"}
    return {
        **dict.fromkeys(("total_size", "allocated_size", "active_size", "requested_size"), size),
        "device": device,
        "address": address,
        "stream": 0,
        "segment_type": "large" if size > 2**20 else "small",
        "blocks": [{**block, "frames": []}],
    }


def _record_memory_history(
    enabled: str | None = "all",
    context: str | None = "all",
    stacks: str = "all",
    max_entries: int = sys.maxsize,
    device: Any = None,
) -> None:
    """No history is kept. As in torch_npu, CUDA's older form with a bool is an error."""
    if enabled not in (None, "state", "all"):
        raise TypeError(f"expected enabled to be 'state', 'all' or None, not {enabled!r}")


def _snapshot(device: Any = None) -> dict[str, Any]:
    return {"segments": memory_snapshot(), "device_traces": [[] for _ in range(device_count())]}


def _dump_snapshot(filename: str = "dump_snapshot.pickle") -> None:
    with open(filename, "wb") as file:
        pickle.dump(_snapshot(), file)


class MemPool:
    def __init__(self, *args: Any, **kwargs: Any) -> None:
        not_emulated("memory pools")


def use_mem_pool(pool: MemPool, device: Any = None) -> NoReturn:
    not_emulated("memory pools")
