"""``torch.cuda`` as translated code sees it: ``torch.npu``, with the gaps filled."""

from __future__ import annotations

import contextlib
import pickle
import threading
from collections.abc import Iterator
from types import ModuleType
from typing import Any, NoReturn

import torch
import torch_npu

from npu_adapter.errors import UnsupportedError
from npu_adapter.translation.event import Event

# Ampere's: the newest for which Megatron picks no kernel or feature that only NVIDIA has.
CAPABILITY = (8, 0)


class _Namespace(ModuleType):
    def __init__(self, name: str, source: Any, **gaps: Any) -> None:
        super().__init__(name)
        vars(self).update(gaps, _source=source)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__") or not hasattr(self._source, name):
            raise AttributeError(
                f"{self.__name__}.{name} has no counterpart in torch_npu. Turn off the option "
                "that uses it."
            )
        value = getattr(self._source, name)
        # Data is read anew each time: torch_npu rebinds default_generators as it initialises.
        if callable(value):
            setattr(self, name, value)
        return value


class _Properties:
    """torch_npu's, whose `major` and `minor` are None and fail every comparison."""

    major, minor = CAPABILITY

    def __init__(self, properties: Any) -> None:
        self._properties = properties

    def __getattr__(self, name: str) -> Any:
        return getattr(self.__dict__.get("_properties"), name)

    def __repr__(self) -> str:
        return repr(self._properties)


def _refuse(name: str) -> NoReturn:
    raise UnsupportedError(
        f"torch.cuda.{name} has no counterpart on an NPU. Turn off the option that uses it."
    )


def _unavailable(name: str) -> type:
    """Something that may be imported and named in annotations, but not used."""
    return type(name, (), {"__new__": lambda *args, **kwargs: _refuse(name)})


def _device_memory_used(device: Any = None) -> int:
    free, total = torch_npu.npu.mem_get_info(device)
    return total - free


def _dump_snapshot(filename: str = "dump_snapshot.pickle") -> None:
    """torch_npu's may also start and stop the profiler, even while another is running."""
    with open(filename, "wb") as file:
        pickle.dump(torch_npu.npu.memory._snapshot(), file)


class _OpenRanges(threading.local):
    """torch_npu 2.10.0 has no range_push or range_pop, only ranges that are ended by id."""

    def __init__(self) -> None:
        self.ids: list[int] = []


_ranges = _OpenRanges()


def _range_push(msg: str) -> int:
    _ranges.ids.append(torch_npu.npu.mstx.range_start(msg))
    return len(_ranges.ids) - 1


def _range_pop() -> int:
    """Return the depth of the range that ended, or -1 if none was open, as NVTX does."""
    if not _ranges.ids:
        return -1
    torch_npu.npu.mstx.range_end(_ranges.ids.pop())
    return len(_ranges.ids)


@contextlib.contextmanager
def _range(msg: str, *args: Any, **kwargs: Any) -> Iterator[None]:
    _range_push(msg.format(*args, **kwargs) if args or kwargs else msg)
    try:
        yield
    finally:
        _range_pop()


_memory_gaps = {
    "CUDAPluggableAllocator": _unavailable("CUDAPluggableAllocator"),
    "mem_get_info": torch_npu.npu.mem_get_info,
}

cuda: Any = _Namespace(
    "torch.cuda",
    torch_npu.npu,
    # torch_npu's own caches the device count, and a rank may not have chosen its devices yet.
    is_available=lambda: torch_npu.npu.device_count() > 0,
    get_device_capability=lambda device=None: CAPABILITY,
    get_device_name=lambda device=None: torch_npu.npu.get_device_name(device),
    get_device_properties=lambda device=None: _Properties(
        torch_npu.npu.get_device_properties(device)
    ),
    # torch_npu 2.10's takes no argument. An NPU does not emulate bf16.
    is_bf16_supported=lambda including_emulation=True: torch_npu.npu.is_bf16_supported(),
    Event=Event,
    _lazy_call=lambda callback, **options: torch_npu.npu._lazy_call(callback),
    device_memory_used=_device_memory_used,
    OutOfMemoryError=torch.OutOfMemoryError,
    CUDAGraph=torch_npu.npu.NPUGraph,
    # Megatron names it in annotations, and not every torch_npu has it.
    ExternalStream=getattr(torch_npu.npu, "ExternalStream", _unavailable("ExternalStream")),
    cudart=_unavailable("cudart"),
    memory=_Namespace(
        "torch.cuda.memory", torch_npu.npu.memory, _dump_snapshot=_dump_snapshot, **_memory_gaps
    ),
    nvtx=_Namespace(
        "torch.cuda.nvtx",
        torch_npu.npu.mstx,
        range=_range,
        range_push=_range_push,
        range_pop=_range_pop,
    ),
    **_memory_gaps,
)

#: ``torch.cuda`` for code that is looking for NVIDIA's hardware: there is none.
no_cuda: Any = _Namespace("torch.cuda", None, is_available=lambda: False, device_count=lambda: 0)
