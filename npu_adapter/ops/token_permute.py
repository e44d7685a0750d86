"""Sorts tokens by expert, and sums the experts' results back into token order.

A token has k slots, one for each expert that it may go to. ``row_of_slot`` is ``[tokens, k]``, and
numbers the slots in the order of the sorted rows. The unused ones come last, and have no row.
"""

from __future__ import annotations

from collections.abc import Hashable
from typing import Any

import torch
import torch_npu
from torch import Tensor

from npu_adapter.ops.derivatives import first_order_only
from npu_adapter.ops.fallback import falls_back, kernel_takes, missing, note_if_missing
from npu_adapter.ops.guard import Guarded, permutation, rounded

_BY_MAP = "npu_moe_token_permute_with_routing_map"
_MOST_EXPERTS, _MOST_SLOTS = 511, 2**24 - 2

Permuted = tuple[Tensor, "Tensor | None", Tensor]


def permute(
    tokens: Tensor,
    routing_map: Tensor,
    probs: Tensor | None,
    experts_per_token: Tensor | None = None,
) -> Permuted | None:
    """Return the rows, their probabilities and `row_of_slot`; or None if no kernel can serve.

    `routing_map` and `probs` are [tokens, experts]. `experts_per_token` is ``routing_map.sum(1)``
    on the host. Without it, the host waits here to get it.
    """
    if not len(tokens) or not kernel_takes("npu_moe_token_permute", tokens):
        return None
    routing_map = routing_map.bool()
    if experts_per_token is None:
        experts_per_token = routing_map.sum(1).cpu()
    count, k = int(experts_per_token.sum()), int(experts_per_token.max())
    if not count:
        no_slots = routing_map.new_empty(len(tokens), 0, dtype=torch.int32)
        return tokens[:0].clone(), None if probs is None else probs.flatten()[:0], no_slots
    if falls_back("npu_moe_token_permute", _why_not(len(tokens), k)):
        return None
    # The kernel that takes the map needs k experts for every token, and one dtype.
    fits = count == len(tokens) * k and (probs is None or probs.dtype == tokens.dtype)
    if fits and _BY_MAP not in missing:
        try:
            rows, row_probs, row_of_slot = _ByMap.apply(tokens, routing_map, probs, count)
            return rows, row_probs, row_of_slot.view(-1, k)
        except RuntimeError as error:
            note_if_missing(_BY_MAP, error)
    return permute_by_index(tokens, routing_map, probs, count, k)


def permute_by_index(
    tokens: Tensor, routing_map: Tensor, probs: Tensor | None, count: int, k: int
) -> Permuted:
    """For any map, with `count` rows in all and at most `k` for a token."""
    used, experts = routing_map.float().topk(k)
    is_even = count == experts.numel()
    # masked_fill would take int64 to the AI CPU.
    keys = experts if is_even else torch.where(used == 0, routing_map.shape[1], experts)
    rows, row_of_slot = _Spread.apply(tokens, keys, count)
    if probs is not None:
        probs = _in_row_order(probs.gather(1, experts), row_of_slot)[:count]
    return rows, probs, row_of_slot


def permute_padded(
    tokens: Tensor, routing_map: Tensor, probs: Tensor | None, capacity: int
) -> Permuted:
    """`capacity` rows for each expert, its own tokens first. The index is each row's token."""
    # Only floats are sorted on the AI Core.
    order = routing_map.t().float().argsort(dim=1, descending=True, stable=True)[:, :capacity]
    row_probs = None if probs is None else probs.t().gather(1, order).flatten()
    return tokens.index_select(0, order.flatten()), row_probs, order.flatten()


def unpermute(rows: Tensor, row_of_slot: Tensor) -> Tensor:
    """Sum each token's rows."""
    if not len(rows) or not kernel_takes("npu_moe_token_unpermute", rows):
        zeros = rows.new_zeros(len(row_of_slot), rows.shape[1])
        return zeros.index_add(0, token_of_row(row_of_slot, len(rows)), rows)
    return _Sum.apply(rows, row_of_slot)


def token_of_row(row_of_slot: Tensor, count: int) -> Tensor:
    """Convert to the index that Megatron's own permutation returns, for `count` rows."""
    tokens = torch.arange(len(row_of_slot), device=row_of_slot.device)
    return _in_row_order(tokens[:, None].expand_as(row_of_slot), row_of_slot)[:count]


def _in_row_order(of_slots: Tensor, row_of_slot: Tensor) -> Tensor:
    values = of_slots.flatten()
    return torch.empty_like(values).scatter(0, row_of_slot.flatten().long(), values)


def _why_not(tokens: int, k: int) -> str | None:
    if k > _MOST_EXPERTS:
        return f"a token goes to more than {_MOST_EXPERTS} experts"
    if tokens * k > _MOST_SLOTS:
        return f"there are more than {_MOST_SLOTS} rows to sort"
    return None


def _kind(rows: Tensor, tokens: int, slots: int, *options: Hashable) -> Hashable:
    return rows.dtype, rows.shape[1], rounded(tokens), slots // tokens, *options


_by_map = Guarded(
    _BY_MAP,
    "token_permute",
    lambda tokens, routing_map, probs, count: torch_npu.npu_moe_token_permute_with_routing_map(
        tokens, routing_map, probs=probs, num_out_tokens=count
    ),
    permutation.by_map,
    lambda tokens, routing_map, probs, count: _kind(
        tokens, len(tokens), count, routing_map.shape[1], probs is None
    ),
    permutation.compare_by_map,
)
_by_map_backward = Guarded(
    f"{_BY_MAP}_grad",
    "token_permute",
    lambda *args: torch.ops.npu.npu_moe_token_permute_with_routing_map_grad(
        *args, args[-1].shape[1], len(args[-1]), False
    ),
    permutation.by_map_backward,
    lambda rows, probs, row_of_slot, routing_map: _kind(
        rows, len(routing_map), len(rows), routing_map.shape[1], probs is None
    ),
    permutation.compare_by_map_backward,
)
_spread = Guarded(
    "npu_moe_token_permute",
    "token_permute",
    lambda *args: torch_npu.npu_moe_token_permute(*args),
    permutation.spread,
    lambda tokens, keys, count: _kind(
        tokens, len(tokens), keys.numel(), keys.dtype, count < keys.numel()
    ),
    permutation.compare_spread,
)
_sum = Guarded(
    "npu_moe_token_unpermute",
    "token_permute",
    # Without weights, the kernel would not sum.
    lambda rows, slots: torch_npu.npu_moe_token_unpermute(
        rows, slots.flatten(), rows.new_ones(slots.shape)
    ),
    permutation.summed,
    lambda rows, slots: _kind(rows, len(slots), slots.numel(), len(rows) < slots.numel()),
    permutation.compare_summed,
)


class _ByMap(torch.autograd.Function):
    """As torch_npu's own formula, whose launch of the backward kernel could not be checked."""

    @staticmethod
    def forward(
        ctx: Any, tokens: Tensor, routing_map: Tensor, probs: Tensor | None, count: int
    ) -> Permuted:
        rows, row_probs, row_of_slot = _by_map(tokens, routing_map, probs, count)
        ctx.set_materialize_grads(False)
        ctx.save_for_backward(row_of_slot, routing_map)
        ctx.like = {"size": rows.shape, "dtype": rows.dtype, "device": rows.device}
        return rows, None if probs is None else row_probs, row_of_slot

    @staticmethod
    @first_order_only("The fused permutation of tokens", "set NPU_ADAPTER_DISABLE=token_permute")
    def backward(ctx: Any, rows: Tensor | None, probs: Tensor | None, _: None) -> Any:
        rows = torch.zeros(**ctx.like) if rows is None else rows
        for_tokens, for_probs = _by_map_backward(rows, probs, *ctx.saved_tensors)
        return for_tokens, None, None if probs is None else for_probs, None


class _Spread(torch.autograd.Function):
    """Copies each token to its slots, sorts those by `keys`, and keeps the first `count`.

    This and `_Sum` are each other's backward, so neither keeps a row. torch_npu's own formulas do.
    """

    @staticmethod
    def forward(ctx: Any, tokens: Tensor, keys: Tensor, count: int) -> tuple[Tensor, Tensor]:
        rows, row_of_slot = _spread(tokens.contiguous(), keys, count)
        row_of_slot = row_of_slot.view_as(keys)
        ctx.set_materialize_grads(False)
        ctx.save_for_backward(row_of_slot)
        return rows, row_of_slot

    @staticmethod
    def backward(ctx: Any, gradient: Tensor | None, _: None) -> tuple[Tensor | None, ...]:
        return None if gradient is None else _Sum.apply(gradient, *ctx.saved_tensors), None, None


class _Sum(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, rows: Tensor, row_of_slot: Tensor) -> Tensor:
        ctx.count = len(rows)
        ctx.save_for_backward(row_of_slot)
        return _sum(rows.contiguous(), row_of_slot)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        # Sorted by the numbers of their rows, the slots land on those rows.
        return _Spread.apply(gradient, *ctx.saved_tensors, ctx.count)[0], None
