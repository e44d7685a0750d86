"""A cache with one slot for each request's state. The slot -1 marks a row of padding."""

from __future__ import annotations

import torch
from torch import Tensor


def read_slots(cache: Tensor, slots: Tensor | None) -> Tensor:
    return cache if slots is None else cache.index_select(0, slots.clamp(min=0))


def write_slots(cache: Tensor, slots: Tensor | None, rows: Tensor) -> None:
    """Leaving the padding out would wait for the device, so it repeats a real row's write."""
    if slots is None:
        cache[: len(rows)].copy_(rows)
        return
    is_real = slots >= 0
    source = torch.arange(len(slots), device=slots.device).where(is_real, is_real.float().argmax())
    slots, rows = slots.index_select(0, source), rows.to(cache.dtype).index_select(0, source)
    rows = rows.where(_each_row(slots >= 0, rows), cache[:1])
    cache.index_copy_(0, slots.clamp(min=0).long(), rows)


def without_padding(output: Tensor, slots: Tensor | None) -> Tensor:
    return output if slots is None else output.masked_fill(_each_row(slots < 0, output), 0)


def _each_row(flags: Tensor, like: Tensor) -> Tensor:
    return flags.view(-1, *[1] * (like.dim() - 1))
