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


def write_steps(cache: Tensor, slots: Tensor | None, rows: Tensor, first: int = 0) -> None:
    """`cache` and `rows` have a second dimension of steps, and `rows` begins at step `first`.

    CANN would copy a slice of the steps out and back for all slots, so the whole cache is indexed.
    """
    steps = rows.shape[1]
    if slots is None or not cache.is_contiguous():
        write_slots(cache[:, first : first + steps], slots, rows)
        return
    if first + steps > cache.shape[1]:
        raise ValueError(f"A slot holds {cache.shape[1]} steps, and {first + steps} were given.")
    # Padding stays negative.
    places = torch.arange(first, first + steps, device=slots.device)
    places = places.add(slots.unsqueeze(1), alpha=cache.shape[1]).flatten()
    write_slots(cache.view(-1, *cache.shape[2:]), places, rows.flatten(0, 1))


def without_padding(output: Tensor, slots: Tensor | None) -> Tensor:
    return output if slots is None else output.masked_fill(_each_row(slots < 0, output), 0)


def _each_row(flags: Tensor, like: Tensor) -> Tensor:
    return flags.view(-1, *[1] * (like.dim() - 1))
