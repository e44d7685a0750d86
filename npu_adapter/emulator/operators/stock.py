"""Stock operators whose CPU kernels do not behave as the card's do."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from npu_adapter.emulator.operators.definition import (
    count_launch,
    host_generator,
    override,
    reserve_random,
)
from npu_adapter.emulator.operators.unordered import in_finishing_order


def _dropout(x: Tensor, p: float, train: bool | None) -> tuple[Tensor, Tensor]:
    """The schema has no generator, so the CPU's kernel would draw from the CPU's."""
    mask = torch.ones_like(x, dtype=torch.bool, memory_format=torch.contiguous_format)
    if train is False:
        return x, mask
    mask.bernoulli_(1 - p, generator=host_generator(*reserve_random()))
    return x * mask * (0 if p == 1 else 1 / (1 - p)), mask


def _fused_adamw(
    parameters: list[Tensor],
    gradients: list[Tensor],
    averages: list[Tensor],
    squares: list[Tensor],
    maxima: list[Tensor],
    steps: list[Tensor],
    **options: Any,
) -> None:
    """A loop over the tensors that ignores the grad scaler's arguments."""
    count_launch("_fused_adamw_", len(parameters))
    count_launch("sub", len(parameters))
    options.update(grad_scale=None, found_inf=None)
    steps = [step.float() for step in steps]
    torch._fused_adamw_(parameters, gradients, averages, squares, maxima, steps, **options)


def _histc(x: Tensor, bins: int, low: float, high: float) -> Tensor:
    """Devices take integers too."""
    return torch.histc(x if x.is_floating_point() else x.double(), bins, low, high).to(x.dtype)


def _embedding_backward(gradient: Tensor, indices: Tensor, *options: Any) -> Tensor:
    rows = gradient.reshape(indices.numel(), gradient.shape[-1])
    shuffled = in_finishing_order(rows, indices.flatten())
    return torch.ops.aten.embedding_dense_backward(*shuffled, *options)


def _index_add(total: Tensor, dim: int, index: Tensor, source: Tensor, *, alpha: Any) -> Tensor:
    if dim == 0 and index.shape == source.shape[:1] != ():
        source, index = in_finishing_order(source, index)
    return total.index_add_(dim, index, source, alpha=alpha)


override("index_add_", _index_add)
override("embedding_dense_backward", _embedding_backward)
override("native_dropout", _dropout)
override("_fused_adamw_", _fused_adamw, count=False)
override("histc", _histc)
