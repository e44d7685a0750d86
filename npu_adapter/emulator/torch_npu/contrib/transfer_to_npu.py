"""Importing this points ``torch.cuda`` at the NPU, for good.

It has the real module's reach and its faults: "cuda" is replaced in every string that is passed by
position, file names too, and TorchScript is turned off.
"""

from __future__ import annotations

import functools
import types
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
import torch.utils._device

from .. import _C, distributed, npu

_TAKE_A_DEVICE: dict[Any, str] = {
    torch: """
        tensor as_tensor scalar_tensor empty empty_strided zeros ones full eye arange range linspace
        logspace rand randn randint randperm normal tril_indices triu_indices from_file frombuffer
        empty_like zeros_like ones_like full_like rand_like randn_like randint_like
        bartlett_window blackman_window hamming_window hann_window kaiser_window
        load set_default_device get_device_module
        is_autocast_enabled set_autocast_enabled get_autocast_dtype set_autocast_dtype
    """,
    torch.cuda: """
        set_device synchronize get_device_name get_device_properties get_device_capability
        current_stream default_stream get_rng_state set_rng_state utilization mem_get_info
        memory_stats memory_summary memory_allocated max_memory_allocated memory_reserved
        max_memory_reserved reset_max_memory_allocated reset_peak_memory_stats
    """,
    torch.Tensor: "to new_tensor new_empty new_empty_strided new_zeros new_ones new_full",
    torch.nn.Module: "to to_empty",
    torch.fft: "fftfreq rfftfreq",
    torch.amp: "custom_fwd custom_bwd",
    torch.autocast: "__init__",
    npu.device: "__init__",
    torch.nn.parallel.DistributedDataParallel: "__init__",
    torch.utils._device.DeviceContext: "__init__",
    dist.ProcessGroup: "_get_backend",
    dist.DeviceMesh: "__init__",
    dist.device_mesh: "init_device_mesh",
}
_KEYWORDS = ("device", "device_type", "device_id", "map_location", "backend")


def _respelt(value: Any, backends: bool = False) -> Any:
    if isinstance(value, str):
        return (value.replace("nccl", "hccl") if backends else value).replace("cuda", "npu")
    if isinstance(value, torch.device) and value.type == "cuda":
        return torch.device("npu", value.index)
    if type(value) is dict:
        return {_respelt(key): _respelt(item) for key, item in value.items()}
    return value


def _respelling(function: Callable[..., Any], backends: bool = False) -> Callable[..., Any]:
    @functools.wraps(function)
    def call(*args: Any, **kwargs: Any) -> Any:
        kwargs.update({k: _respelt(kwargs[k], backends) for k in _KEYWORDS if k in kwargs})
        return function(*(_respelt(value, backends) for value in args), **kwargs)

    return call


class _AnyGenerator(type(torch.Generator)):  # type: ignore[misc]
    def __instancecheck__(cls, value: object) -> bool:
        return isinstance(value, torch._C.Generator)


class _Generator(torch.Generator, metaclass=_AnyGenerator):
    def __new__(cls, device: Any = "cpu") -> Any:
        return torch._C.Generator(_respelt(device))


def _copy_names(source: Any, target: Any) -> None:
    for name, value in vars(source).items():
        if not name.startswith("_") and not isinstance(value, types.ModuleType):
            setattr(target, name, value)


def _transfer(torch: Any, dist: Any) -> None:
    # torch.device(...) contexts find the factories by identity, so their list is made first.
    torch.utils._device._device_constructors()
    _copy_names(npu, torch.cuda)
    _copy_names(npu.amp, torch.cuda.amp)
    _copy_names(npu.random, torch.cuda.random)
    npu._lazy_call(lambda: setattr(torch.cuda, "default_generators", npu.default_generators))
    torch.cuda.CUDAGraph, torch.cuda.DoubleTensor = npu.NPUGraph, torch.cuda.FloatTensor
    for owner, names in _TAKE_A_DEVICE.items():
        for name in names.split():
            setattr(owner, name, _respelling(getattr(owner, name)))
    torch.nn.parameter.UninitializedTensorMixin._allowed_methods.append(torch.Tensor.to)
    torch.Generator = _Generator
    torch.Tensor.cuda, torch.Tensor.is_cuda = torch.Tensor.npu, torch.Tensor.is_npu
    torch.nn.Module.cuda = torch.nn.Module.npu
    torch.jit.script = lambda obj, *args, **kwargs: obj
    torch._utils._get_available_device_type = lambda: "npu"
    c10d = dist.distributed_c10d
    dist.init_process_group = _respelling(dist.init_process_group, backends=True)
    c10d._new_group_with_tag = _respelling(c10d._new_group_with_tag, backends=True)
    dist.is_nccl_available = distributed.is_hccl_available
    dist.ProcessGroupNCCL = c10d.ProcessGroupNCCL = _C._distributed_c10d.ProcessGroupHCCL
    dist.Backend.default_device_backend_map.pop("cuda", None)


_transfer(torch, dist)
