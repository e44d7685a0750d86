"""The kernels that sort tokens by expert, in plain torch, and their checks."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from npu_adapter.ops.guard.limits import Comparison, tolerance
from npu_adapter.ops.guard.samples import parts, take


def _slot_of_row(keys: Tensor) -> Tensor:
    # Only floats are sorted on the AI Core. They hold every key exactly.
    return keys.flatten().float().argsort(stable=True)


def _experts(routing_map: Tensor, k: int) -> Tensor:
    """``[tokens, k]``, each token's in rising order."""
    chosen = [routing_map[part].float().topk(k)[1] for part in parts(*routing_map.shape)]
    return _sorted(torch.cat(chosen)).long()


def _sorted(of_slots: Tensor) -> Tensor:
    return of_slots.float().sort(1)[0]


def spread(tokens: Tensor, keys: Tensor, count: int) -> tuple[Tensor, Tensor]:
    slots = _slot_of_row(keys)
    return tokens.index_select(0, slots[:count] // keys.shape[1]), _slot_of_row(slots).int()


def compare_spread(results: Any, tokens: Tensor, keys: Tensor, count: int) -> Iterator[Comparison]:
    return _compare_order(results[0], results[1], tokens, _slot_of_row(keys), count)


def _compare_order(
    rows: Tensor, row_of_slot: Tensor, tokens: Tensor, slots: Tensor, count: int
) -> Iterator[Comparison]:
    sources = take(slots[:count], 0) // (len(slots) // len(tokens))
    yield Comparison("the rows", take(rows, 0), tokens.index_select(0, sources))
    # Slots without a row may come in any order.
    found = row_of_slot.flatten().float().index_select(0, slots).clamp(max=count)
    wanted = torch.arange(len(slots), dtype=torch.float32, device=slots.device).clamp(max=count)
    yield Comparison("the index", found, wanted, dtype=torch.int32, may_be_zero=True)


def by_map(tokens: Tensor, routing_map: Tensor, probs: Tensor | None, count: int) -> Any:
    experts = _experts(routing_map, count // len(tokens))
    rows, row_of_slot = spread(tokens, experts, count)
    if probs is not None:
        probs = probs.gather(1, experts).flatten().index_select(0, _slot_of_row(experts))
    return rows, probs, row_of_slot


def compare_by_map(
    results: Any, tokens: Tensor, routing_map: Tensor, probs: Tensor | None, count: int
) -> Iterator[Comparison]:
    rows, row_probs, row_of_slot = results
    experts = _experts(routing_map, count // len(tokens))
    slots = _slot_of_row(experts)
    yield from _compare_order(rows, _sorted(row_of_slot.view_as(experts)), tokens, slots, count)
    if probs is not None:
        wanted = probs.gather(1, experts).flatten().index_select(0, slots)
        yield Comparison("the probabilities", row_probs, wanted)


def _terms(rows: Tensor, row_of_slot: Tensor) -> Tensor:
    """``[tokens, k, width]`` in fp32, with zeros for a slot that has no row."""
    index = row_of_slot.flatten()
    terms = rows.index_select(0, index.clamp(max=len(rows) - 1)).float()
    return terms.masked_fill((index >= len(rows))[:, None], 0).unflatten(0, row_of_slot.shape)


def summed(rows: Tensor, row_of_slot: Tensor) -> Tensor:
    each = parts(len(row_of_slot), row_of_slot.shape[1] * rows.shape[1] // 16 + 1)
    return torch.cat([_terms(rows, row_of_slot[part]).sum(1).to(rows.dtype) for part in each])


def compare_summed(result: Tensor, rows: Tensor, row_of_slot: Tensor) -> Iterator[Comparison]:
    terms = _terms(rows, take(row_of_slot, 0))
    slack = terms.abs().sum(1) * (tolerance(rows.dtype) / 2)
    yield Comparison("the sums", take(result, 0), terms.sum(1), slack)


def _probs_grad(grad: Tensor, row_of_slot: Tensor, routing_map: Tensor) -> Tensor:
    of_slots = grad.index_select(0, _sorted(row_of_slot).flatten().long()).view_as(row_of_slot)
    zeros = torch.zeros_like(routing_map, dtype=torch.float32)
    return zeros.scatter(1, _experts(routing_map, row_of_slot.shape[1]), of_slots.float())


def by_map_backward(
    rows: Tensor, probs: Tensor | None, row_of_slot: Tensor, routing_map: Tensor
) -> tuple[Tensor, Tensor | None]:
    slots = row_of_slot.view(len(routing_map), -1)
    for_probs = None if probs is None else _probs_grad(probs, slots, routing_map).to(probs.dtype)
    return summed(rows, slots), for_probs


def compare_by_map_backward(
    results: Any, rows: Tensor, probs: Tensor | None, row_of_slot: Tensor, routing_map: Tensor
) -> Iterator[Comparison]:
    slots = row_of_slot.view(len(routing_map), -1)
    yield from compare_summed(results[0], rows, slots)
    if probs is not None:
        wanted = _probs_grad(probs, take(slots, 0), take(routing_map, 0))
        yield Comparison("the probabilities' gradient", take(results[1], 0), wanted)
