"""Completes the attributes by which Megatron decides how a parameter's gradient is reduced."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from megatron.core.tensor_parallel import layers
from torch import Tensor


def init_embedding(original: Callable[..., None], self: Any, *args: Any, **kwargs: Any) -> None:
    original(self, *args, **kwargs)
    _mark_split(self.weight, 0)


def init_linear(original: Callable[..., None], self: Any, *args: Any, **kwargs: Any) -> None:
    original(self, *args, **kwargs)
    dim = 1 if isinstance(self, layers.RowParallelLinear) else 0
    _mark_split(self.weight, dim, kwargs.get("stride", 1))
    if self.is_expert:
        _mark_experts(self)


def init_legacy_experts(
    original: Callable[..., None], self: Any, *args: Any, **kwargs: Any
) -> None:
    original(self, *args, **kwargs)
    _mark_split(self.weight1, 1)
    _mark_split(self.weight2, 0)
    _mark_experts(self)


def _mark_split(weight: Tensor | None, dim: int, stride: int = 1) -> None:
    if weight is not None and not hasattr(weight, "tensor_model_parallel"):
        layers.set_tensor_model_parallel_attributes(weight, True, dim, stride)


def _mark_experts(module: Any) -> None:
    """Experts that are split unlike the dense layers have other replicas than those."""
    if module.config.expert_tensor_parallel_size != module.config.tensor_model_parallel_size:
        for parameter in module.parameters(recurse=False):
            parameter.allreduce = False
