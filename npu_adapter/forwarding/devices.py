"""Wrappers that turn CUDA device arguments into NPU ones."""

from __future__ import annotations

import functools
import re
from collections.abc import Callable
from typing import Any

import torch

from npu_adapter import torch_compat

Function = Callable[..., Any]

_CUDA = re.compile(r"cuda(:\d+)?")


def to_npu(value: Any) -> Any:
    """Return the NPU's spelling of a CUDA device, and anything else as it is."""
    if isinstance(value, torch.device):
        return torch.device("npu", value.index) if value.type == "cuda" else value
    if isinstance(value, str) and _CUDA.fullmatch(value):
        return "npu" + value[4:]
    return value


def with_npu_arguments(function: Function) -> Function:
    """Wrap a function all of whose arguments that look like a device are one."""

    @functools.wraps(function)
    def forwarded(*args: Any, **kwargs: Any) -> Any:
        return function(*map(to_npu, args), **{k: to_npu(v) for k, v in kwargs.items()})

    return forwarded


def with_npu_device(function: Function) -> Function:
    """Wrap a factory, which takes its device by keyword. This is a hot path."""

    @functools.wraps(function)
    def forwarded(*args: Any, **kwargs: Any) -> Any:
        if not kwargs:
            return function(*args)
        if "device" in kwargs:
            kwargs["device"] = to_npu(kwargs["device"])
        return function(*args, **kwargs)

    return forwarded


def torch_factory(function: Function) -> Function:
    """Wrap a factory of the torch module, and keep it known to torch's own machinery."""
    forwarded = with_npu_device(function)
    forwarded.__qualname__ = function.__name__
    torch_compat.register_factory(forwarded, function.__name__)
    return forwarded


def tensor_to(function: Function) -> Function:
    @functools.wraps(function)
    def to(self: torch.Tensor, *args: Any, **kwargs: Any) -> Any:
        if args and type(args[0]) is not torch.dtype:
            args = (to_npu(args[0]), *args[1:])
        if "device" in kwargs:
            kwargs["device"] = to_npu(kwargs["device"])
        return function(self, *args, **kwargs)

    return to


def tensor_cuda(function: Function) -> Function:
    @functools.wraps(function)
    def cuda(self: torch.Tensor, device: Any = None, *args: Any, **kwargs: Any) -> Any:
        return self.npu(to_npu(device), *args, **kwargs)  # type: ignore[attr-defined]

    return cuda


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


def on_torch_npu(name: str) -> Any:
    """What ``torch.cuda.NAME`` is on an NPU, taking CUDA's spelling of devices too."""
    from npu_adapter.translation.cuda_namespace import cuda

    counterpart = functools.reduce(getattr, name.split("."), cuda)
    if name.endswith("Tensor"):
        return counterpart
    is_class = name[0].isupper() or name == "device"
    return (class_with_npu_arguments if is_class else with_npu_arguments)(counterpart)
