"""Megatron-Bridge's LoRA adapters for experts, its trainer, and the models it cannot convert."""

from __future__ import annotations

from collections.abc import Callable
from types import ModuleType
from typing import Any

import torch
from torch import Tensor

from npu_adapter.errors import UnsupportedError
from npu_adapter.ops.grouped_matmul import grouped_matmul
from npu_adapter.translation.stand_ins import module


def nvidia_resiliency_ext() -> ModuleType:
    """The trainer imports one class for an annotation. In-process restarts need the real one."""
    inprocess = module("nvidia_resiliency_ext.inprocess", CallWrapper=type("CallWrapper", (), {}))
    return module("nvidia_resiliency_ext", inprocess=inprocess)


def can_use_grouped_matmul(original: Callable[..., bool], self: Any, x: Tensor) -> bool:
    """Upstream asks for an NVIDIA card. Our kernel falls back by itself."""
    return x.device.type == "npu" and x.dtype == self.linear_in.weight.dtype


def grouped_projection(
    original: Callable[..., Tensor], self: Any, x: Tensor, *, weight: Tensor, **options: Any
) -> Tensor:
    return grouped_matmul(x, weight.mT, options["m_splits"])


def with_visible_gradients(original: Callable[..., None], self: Any) -> None:
    """A hook sums a shared adapter's gradient over the expert-parallel ranks. With gradient
    accumulation fusion it would be handed a placeholder, and each rank would train alone."""
    for linear in (self.linear_in, self.linear_out):
        linear.gradient_accumulation_fusion = False
    original(self)


def refuse_2d(original: Callable[..., str], self: Any, layer: torch.nn.Module) -> str:
    """Upstream would take a 2D layer for a replicated one, by the "Norm" in its name."""
    from npu_adapter.mcore.tp_2d.shards import Sharded2D

    if isinstance(layer, Sharded2D):
        raise UnsupportedError(
            "Megatron-Bridge cannot convert weights that 2D tensor parallelism has cut both ways. "
            "Convert with tp_2d off, and load that Megatron checkpoint into the 2D model."
        )
    return original(self, layer)
