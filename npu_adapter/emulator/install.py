"""Registers the device with torch, and makes the changes that importing torch_npu makes."""

from __future__ import annotations

import importlib
import importlib.util
import os
import sys
from multiprocessing.reduction import ForkingPickler
from pathlib import Path
from types import ModuleType
from typing import Any

import torch
import torch.multiprocessing.reductions
import torch.utils.checkpoint

from npu_adapter.emulator import autocast, hccl, operators
from npu_adapter.emulator.ai_cpu import AI_CORE_TYPES, runs_on_ai_cpu
from npu_adapter.emulator.native import runtime
from npu_adapter.emulator.release import IS_2_10

# Their CPU kernels touch only sizes, strides and storages.
_UNCHANGED = [
    "as_strided",
    "view",
    "_reshape_alias",
    "unfold",
    "view_as_real",
    "view_as_complex",
    "resize_",
    "is_set_to",
    "set_.source_Tensor",
    "set_.source_Storage",
    "set_.source_Storage_storage_offset",
]
# Single kernels on a card, which torch would otherwise decompose or refuse.
_WHOLE = [
    "convolution",
    "convolution_backward",
    "_chunk_cat",
    "_chunk_cat.out",
    "split_with_sizes_copy.out",
]


def install() -> None:
    torch.utils.rename_privateuse1_backend("npu")
    runtime.install(_host_kernels(), _UNCHANGED, hccl.finish_all, AI_CORE_TYPES, runs_on_ai_cpu)
    torch_npu = _import_as_torch_npu()
    torch._register_device_module("npu", torch_npu.npu)
    torch.utils.generate_methods_for_privateuse1_backend(for_storage=True)
    uninitialised = vars(torch.nn.parameter)["UninitializedTensorMixin"]
    uninitialised._allowed_methods.append(vars(torch.Tensor)["npu"])
    torch.utils.checkpoint.DefaultDeviceType.set_device_type("npu")
    os.register_at_fork(after_in_child=runtime.after_fork)
    ForkingPickler.register(torch.UntypedStorage, _share_host_storage)
    _ask_chip_for_foreach(torch_npu.npu)
    if IS_2_10:
        vars(torch._C)["_accelerator_isAllocatorInitialized"] = _no_device_allocator
    autocast.install()
    hccl.install()
    operators.install()


def _host_kernels() -> list[str]:
    """The operators for which a generic decomposition would win over the fallback."""

    def registered(key: str) -> set[str]:
        names = torch._C._dispatch_get_registrations_for_dispatch_key(key)
        return {name.removeprefix("aten::") for name in names if name.startswith("aten::")}

    explicit = registered("CompositeExplicitAutograd")
    generic = registered("CompositeExplicitAutogradNonFunctional")
    generic |= explicit | registered("CompositeImplicitAutograd")
    foreach = {name for name in explicit if name.startswith("_foreach_")}
    foreach -= {"_foreach_mul_.Tensor", "_foreach_mul.Tensor"}  # A loop on the card as well.
    generic.remove("index_add_")  # operators/stock.py has its kernel.
    return sorted((registered("CPU") & generic | foreach | set(_WHOLE)) - set(_UNCHANGED))


def _import_as_torch_npu() -> ModuleType:
    source = Path(__file__).parent / "torch_npu" / "__init__.py"
    spec = importlib.util.spec_from_file_location("torch_npu", source)
    assert spec is not None and spec.loader is not None
    module = sys.modules["torch_npu"] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


def _share_host_storage(storage: torch.UntypedStorage) -> Any:
    if storage.device.type == "npu":
        raise RuntimeError(
            "An npu tensor cannot be sent to another process: that needs a recent driver and is "
            "missing on some chips. Copy it to the host first."
        )
    return torch.multiprocessing.reductions.reduce_storage(storage)


def _no_device_allocator() -> bool:
    raise RuntimeError("Allocator for npu is not a DeviceAllocator. Use torch.npu's statistics.")


def _ask_chip_for_foreach(npu: ModuleType) -> None:
    """torch_npu looks at the chip here, which initialises the device for CPU parameters too."""
    optimizer: Any = importlib.import_module("torch.optim.optimizer")
    stock = optimizer._get_foreach_kernels_supported_devices

    def supported_devices() -> list[str]:
        npu.current_device()
        return stock()

    optimizer._get_foreach_kernels_supported_devices = supported_devices
