"""A gated delta net's states between the steps of generation, where Megatron keeps none."""

from __future__ import annotations

import itertools
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from npu_adapter.errors import UnsupportedError

_KINDS = ("convolution", "rule")


@dataclass
class States:
    """The sequences of one call. Without `caches` they start from nothing and leave nothing.

    Attributes:
        bounds: Their cumulative lengths, if they are packed.
        slots: The row of each in the caches.
    """

    bounds: list[int] | None
    caches: dict[str, Tensor] | None = None
    slots: Tensor | None = None

    def arguments(self, kind: str) -> dict[str, Any]:
        if self.caches is None or self.slots is None:
            return {"cu_seqlens": self.bounds}
        initial = self.caches[kind].index_select(0, self.slots)
        return {"cu_seqlens": self.bounds, "initial_state": initial, "output_final_state": True}

    def keep(self, kind: str, final: Tensor | None) -> None:
        if self.caches is not None and self.slots is not None and final is not None:
            self.caches[kind].index_copy_(0, self.slots, final.to(self.caches[kind].dtype))


def states_for(layer: Any, context: Any, batch: int) -> States:
    if context.is_static_batching():
        return _of_static_batch(layer, context, batch)
    return _of_requests(layer, context)


def _empty_caches(layer: Any, rows: int) -> dict[str, Tensor]:
    weight = layer.conv1d.weight
    shape = rows, layer.num_v_heads_local_tp, layer.key_head_dim, layer.value_head_dim
    return {
        "convolution": weight.new_zeros(rows, len(weight), layer.conv_kernel_dim),
        "rule": weight.new_zeros(shape, dtype=torch.float32),
    }


def _of_static_batch(layer: Any, context: Any, batch: int) -> States:
    memory, first = context.key_value_memory_dict, context.batch_size_offset
    if layer.layer_number not in memory:
        # Beside the keys and values, and like them with the batch second: beam search reorders it.
        empty = _empty_caches(layer, context.max_batch_size)
        memory[layer.layer_number] = tuple(empty[kind].unsqueeze(0) for kind in _KINDS)
    caches = dict(zip(_KINDS, (cache[0] for cache in memory[layer.layer_number]), strict=True))
    if context.sequence_len_offset == 0:
        for cache in caches.values():
            cache[first : first + batch].zero_()
    return States(None, caches, torch.arange(first, first + batch, device=caches["rule"].device))


@dataclass
class _Requests:
    """One layer's caches, which grow with the number of requests, and the slot of each."""

    caches: dict[str, Tensor]
    slots: dict[int, int] = field(default_factory=dict)

    def admit(self, starting: list[int], alive: set[int]) -> None:
        kept = alive - set(starting)
        self.slots = {request: slot for request, slot in self.slots.items() if request in kept}
        taken = set(self.slots.values())
        free = list(
            itertools.islice((n for n in itertools.count() if n not in taken), len(starting))
        )
        self.slots.update(zip(starting, free, strict=True))
        for kind, cache in self.caches.items():
            if free[-1] >= len(cache):
                self.caches[kind] = cache.new_zeros(
                    max(free[-1] + 1, 2 * len(cache)), *cache.shape[1:]
                )
                self.caches[kind][: len(cache)] = cache
            self.caches[kind].index_fill_(0, torch.tensor(free, device=cache.device), 0)


def _of_requests(layer: Any, context: Any) -> States:
    for option in ("enable_prefix_caching", "num_speculative_tokens"):
        if getattr(context, option, None):
            raise UnsupportedError(
                f"A gated delta net cannot generate with {option}, since its state cannot go back "
                "to an earlier token. Turn the option off."
            )
    paused, total = context.paused_request_count, context.total_request_count
    if total == paused:  # A step that only keeps the other expert-parallel ranks company.
        return States(None)
    requests = context.request_ids[:total].tolist()
    lengths = context.request_query_lengths[paused:total].tolist()
    seen = context.request_kv_length_offsets[paused:total].tolist()
    layers = vars(context).setdefault("_gated_delta_states", {})
    if layer.layer_number not in layers:
        layers[layer.layer_number] = _Requests(_empty_caches(layer, 0))
    known, active = layers[layer.layer_number], requests[paused:]
    if starting := [request for request, tokens in zip(active, seen, strict=True) if not tokens]:
        # A request in chunked prefill is out of the list between its chunks.
        known.admit(starting, {*requests, context.chunked_prefill_request_id})
    slots = torch.tensor([known.slots[request] for request in active])
    bounds = [0, *itertools.accumulate(lengths)]
    return States(bounds, known.caches, slots.to(known.caches["rule"].device))
