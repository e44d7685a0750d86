"""Lazy initialisation, the current device, and what the device says about itself."""

from __future__ import annotations

import os
import re
import sys
import threading
import uuid
import warnings
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch

from npu_adapter.emulator.chips import current_chip
from npu_adapter.emulator.native import runtime
from npu_adapter.emulator.release import IS_2_10

__all__ = [
    "_get_device_index",
    "_is_in_bad_fork",
    "_lazy_call",
    "_lazy_init",
    "current_device",
    "device",
    "device_count",
    "device_of",
    "get_device_capability",
    "get_device_name",
    "get_device_properties",
    "get_soc_version",
    "init",
    "is_available",
    "is_bf16_supported",
    "is_initialized",
    "mem_get_info",
    "set_device",
    "synchronize",
    "utilization",
]
if not IS_2_10:
    __all__ += ["_sleep"]

_npu: Any = sys.modules[str(__package__)]
_queued: list[Callable[[], object]] = []
_lock = threading.RLock()
_initializing = False


def _is_in_bad_fork() -> bool:
    return runtime.forked()


def is_initialized() -> bool:
    return _npu._initialized and not runtime.forked()


def init() -> None:
    _lazy_init()


def _lazy_init() -> None:
    global _initializing
    runtime.use_device()
    if _npu._initialized:
        return
    with _lock:
        if _npu._initialized or _initializing:
            return
        _npu.default_generators = tuple(
            runtime.default_generator(index) for index in range(runtime.runtime_devices())
        )
        _initializing = True
        try:
            for callback in _queued:
                callback()
        except Exception as error:
            # The real library misspells its exception class here.
            raise NameError("name 'DeferredNpuCallError' is not defined") from error
        finally:
            _initializing = False
        _npu._initialized = True


def _lazy_call(cb: Callable[[], object]) -> None:
    if is_initialized():
        cb()
    else:
        _queued.append(cb)


def is_available() -> bool:
    return runtime.runtime_devices() > 0


def device_count() -> int:
    return runtime.runtime_devices() if runtime.in_use() else runtime.visible_devices()


def _get_device_index(device: Any, optional: bool = False, allow_cpu: bool = False) -> int:
    if isinstance(device, int):
        return device
    if isinstance(device, _npu.device):
        return device.idx
    if isinstance(device, str):
        device = torch.device(device)
    if isinstance(device, torch.device):
        if device.type == "cpu" and allow_cpu:
            return -1
        if device.type != "npu":
            raise ValueError(f"Expected a npu device, but got: {device}")
        if device.index is not None:
            return device.index
    if not optional:
        raise ValueError(f"Expected a device with an index or an integer, but got: {device}")
    return current_device()


def current_device() -> int:
    _lazy_init()
    return runtime.current_device()


def set_device(device: Any) -> None:
    index = _get_device_index(device, optional=True)
    if index >= 0:
        runtime.set_device(index)
        _lazy_init()


class device:
    def __init__(self, device: Any) -> None:
        self.idx = _get_device_index(device, optional=True)
        self.prev_idx = -1

    def __enter__(self) -> None:
        if self.idx >= 0:
            self.prev_idx = runtime.current_device()
            runtime.set_device(self.idx)
            _lazy_init()

    def __exit__(self, *args: object) -> None:
        if self.idx >= 0:
            runtime.set_device(self.prev_idx)


class device_of(device):
    def __init__(self, obj: Any) -> None:
        super().__init__(obj.get_device() if obj.is_npu else -1)


def synchronize(device: Any = None) -> None:
    _lazy_init()
    torch._C._accelerator_synchronizeDevice(_get_device_index(device, optional=True))


def _sleep(cycles: int) -> None:
    runtime.launches.add("sleep")


def _is_bf16_supported(including_emulation: bool = False) -> bool:
    _lazy_init()
    return True


is_bf16_supported = (lambda: _is_bf16_supported()) if IS_2_10 else _is_bf16_supported


@dataclass(frozen=True)
class _NPUDeviceProperties:
    name: str
    total_memory: int
    uuid: uuid.UUID
    cube_core_num: int = 24
    vector_core_num: int = 48
    multi_processor_count: int = 48
    L2_cache_size: int = 192 << 20
    major: None = None
    minor: None = None
    warp_size: None = None
    gcnArchName: None = None


def _valid_index(device: Any) -> int:
    index = _get_device_index(device, optional=True)
    if not 0 <= index < device_count():
        raise AssertionError("Invalid device id")
    return index


def get_device_name(device_name: Any = None) -> str:
    _valid_index(device_name)
    return current_chip().device_name


def get_soc_version() -> int:
    _lazy_init()
    return current_chip().soc_version


def get_device_properties(device_name: Any = None) -> _NPUDeviceProperties:
    index = _valid_index(device_name)
    return _NPUDeviceProperties(
        get_device_name(index), mem_get_info(index)[1], uuid.UUID(int=index)
    )


def get_device_capability(device: Any = None) -> tuple[int, int] | None:
    warnings.warn(
        "An NPU has no compute capability; TORCH_NPU_DEVICE_CAPABILITY sets a pretend one.",
        stacklevel=2,
    )
    chosen = re.fullmatch(r"(\d+)\.(\d+)", os.environ.get("TORCH_NPU_DEVICE_CAPABILITY", ""))
    return (int(chosen[1]), int(chosen[2])) if chosen else None


def utilization(device: Any = None) -> int:
    _valid_index(device)
    _lazy_init()
    return 0


def mem_get_info(device: Any = None) -> tuple[int, int]:
    index = _valid_index(device)
    _lazy_init()
    return torch._C._accelerator_getMemoryInfo(index)
