"""Wrappers that turn CUDA device arguments into NPU ones."""

from __future__ import annotations

import functools
from collections.abc import Callable
from types import BuiltinFunctionType
from typing import Any

import torch

from npu_adapter import torch_compat
from npu_adapter.translation.questions import is_request
from npu_adapter.translation.spellings import to_npu

Function = Callable[..., Any]

_DEVICES: Any = (str, torch.device)


def with_npu_arguments(function: Function) -> Function:
    """Wrap a function all of whose arguments that look like a device are one."""

    @functools.wraps(function)
    def forwarded(*args: Any, **kwargs: Any) -> Any:
        # Each linear's backward comes here through autocast, with nothing to change.
        for value in (*args, *kwargs.values()):
            if isinstance(value, _DEVICES) and "cuda" in getattr(value, "type", value):
                return function(*map(to_npu, args), **{k: to_npu(v) for k, v in kwargs.items()})
        return function(*args, **kwargs)

    return forwarded


def with_npu_device(function: Function) -> Function:
    """Wrap a factory, which takes its device by keyword. This is a hot path."""

    @functools.wraps(function)
    def forwarded(*args: Any, **kwargs: Any) -> Any:
        if not kwargs:
            return function(*args)
        device = kwargs.get("device")
        if isinstance(device, _DEVICES) and "cuda" in getattr(device, "type", device):
            kwargs["device"] = to_npu(device)
        return function(*args, **kwargs)

    return forwarded


def torch_factory(function: Function) -> Function:
    """Wrap a factory of the torch module, and keep it known to torch's own machinery."""
    forwarded = with_npu_device(function)
    if isinstance(function, BuiltinFunctionType):
        # By its public name, so that it pickles.
        forwarded.__module__, _, forwarded.__qualname__ = _public_name(function).rpartition(".")
        torch_compat.register_factory(forwarded, function.__name__)
    return forwarded


def tensor_to(function: Function) -> Function:
    @functools.wraps(function)
    def to(self: torch.Tensor, *args: Any, **kwargs: Any) -> Any:
        device = args[0] if args else kwargs.get("device")
        if isinstance(device, _DEVICES) and "cuda" in getattr(device, "type", device):
            if args:
                args = (to_npu(device), *args[1:])
            else:
                kwargs["device"] = to_npu(device)
        return function(self, *args, **kwargs)

    return to


def tensor_cuda(function: Function) -> Function:
    @functools.wraps(function)
    def cuda(self: torch.Tensor, device: Any = None, *args: Any, **kwargs: Any) -> Any:
        return self.npu(to_npu(device), *args, **kwargs)  # type: ignore[attr-defined]

    return cuda


def tensor_type(function: Function) -> Function:
    @functools.wraps(function)
    def type(self: torch.Tensor, dtype: Any = None, *args: Any, **kwargs: Any) -> Any:
        return function(self, to_npu(dtype), *args, **kwargs)

    return type


def class_with_npu_arguments(base: type) -> type:
    """Stand in for a class whose constructor cannot be wrapped. It makes instances of `base`."""

    class Forwarding(type(base)):  # type: ignore[misc]
        def __call__(cls, *args: Any, **kwargs: Any) -> Any:
            build = base if cls is stand_in else super().__call__
            return build(*map(to_npu, args), **{k: to_npu(v) for k, v in kwargs.items()})

        def __instancecheck__(cls, value: Any) -> bool:
            return isinstance(value, base) if cls is stand_in else super().__instancecheck__(value)

        def __subclasscheck__(cls, other: type) -> bool:
            return issubclass(other, base) if cls is stand_in else super().__subclasscheck__(other)

    namespace = {"__module__": base.__module__, "__doc__": base.__doc__}
    stand_in: type = Forwarding(base.__name__, (base,), namespace)
    return stand_in


def on_torch_npu(path: str) -> Any:
    """What ``torch.cuda:NAME`` is on an NPU, taking CUDA's spelling of devices too."""
    from npu_adapter.translation.cuda_namespace import cuda

    name = path.partition(":")[2]
    counterpart = functools.reduce(getattr, name.split("."), cuda)
    if name.endswith("Tensor"):
        return counterpart
    is_class = isinstance(counterpart, type)
    return (class_with_npu_arguments if is_class else with_npu_arguments)(counterpart)


def cuda_requests() -> list[str]:
    """All of torch.cuda's interface that is a request, and that this torch_npu has."""
    from npu_adapter.translation.cuda_namespace import cuda

    names = [n for n in torch.cuda.__all__ if is_request(n) and callable(getattr(cuda, n, None))]
    ranges = ["nvtx.range_push", "nvtx.range_pop", "nvtx.mark"]
    return [f"torch.cuda:{name}" for name in (*names, *ranges)]


def factories() -> list[str]:
    """Those that ``with torch.device(...)`` knows, and those that it leaves to their arguments."""
    known = [_public_name(function).removeprefix("torch.") for function in torch_compat.factories()]
    alike = [name for name in dir(torch) if name.endswith("_like")]
    return [f"torch:{name}" for name in sorted({*known, *alike, "normal", "from_file"})]


def tensor_factories() -> list[str]:
    return [f"torch:Tensor.{name}" for name in dir(torch.Tensor) if name.startswith("new_")]


def _public_name(factory: Function) -> str:
    if factory.__name__.startswith("fft_"):
        return f"torch.fft.{factory.__name__.removeprefix('fft_')}"
    return f"{factory.__module__}.{factory.__name__}"
