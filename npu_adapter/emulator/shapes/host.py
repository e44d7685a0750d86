"""An offloaded optimizer keeps its state on the host. In a plan that is never written, so the
kernel never gives it any pages."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode

from npu_adapter.emulator.shapes import values

_aten = torch.ops.aten
_COPIES = (_aten.clone.default, _aten._to_copy.default, _aten.zeros_like.default)


class UnwrittenHostMemory(TorchDispatchMode):
    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        tensors = list(values.tensors_in(args))
        if str(kwargs.get("device") or "cpu") != "cpu" or not all(t.is_cpu for t in tensors):
            return func(*args, **kwargs)
        if func is _aten.zeros.default:
            empty = _aten.empty.memory_format(*args, **kwargs)
            return empty if _is_large(empty) else empty.zero_()
        if any(map(_is_large, tensors)):
            if func in _COPIES:
                return torch.empty_like(args[0], dtype=kwargs.get("dtype"))
            if func is _aten._pin_memory.default:
                return torch.empty_like(args[0], pin_memory=True)
            if func.overloadpacket.__name__.endswith("_") and not func.is_view:
                return args[0] if func._schema.returns else None
        return func(*args, **kwargs)


def _is_large(tensor: Tensor) -> bool:
    return tensor.is_floating_point() and not values.is_small(tensor.numel(), tensor.dtype)
