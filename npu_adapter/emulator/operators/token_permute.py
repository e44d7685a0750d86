"""The permutations of tokens, by indices and by a routing map, and their backwards."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from npu_adapter.emulator.operators.definition import FLOATS, Gradient, define, require
from npu_adapter.emulator.release import IS_2_10


def _check_tokens(tokens: Tensor, padded_mode: bool) -> None:
    require(tokens.dim() == 2, "the token permutation takes 2-D tokens")
    require(tokens.dtype in FLOATS, f"the token permutation does not support {tokens.dtype}")
    require(not padded_mode, "the token permutation does not support padded_mode")


def _rows_of_slots(rows: Tensor, row_of_slot: Tensor) -> Tensor:
    """In float32. A slot whose row was dropped by ``num_out_tokens`` reads as zeros."""
    padded = torch.cat([rows.float(), rows.new_zeros(1, rows.shape[1]).float()])
    return padded[row_of_slot.long().clamp(max=len(rows))]


def _permute(tokens: Tensor, indices: Tensor, rows: int | None, padded: bool) -> tuple[Tensor, ...]:
    _check_tokens(tokens, padded)
    require(indices.dtype in (torch.int32, torch.int64), "npu_moe_token_permute: integer indices")
    require(len(indices) == len(tokens), "npu_moe_token_permute: one row of indices for each token")
    k = indices.shape[1:].numel()
    require(k <= 512, "npu_moe_token_permute: at most 512 experts for a token")
    slots = indices.flatten().argsort(stable=True)
    return tokens[slots[: rows or None] // k], slots.argsort().int()


def _permute_backward(
    gradient: Tensor, row_of_slot: Tensor, tokens: int, dtype: torch.dtype, k: int, padded: bool
) -> Tensor:
    return _rows_of_slots(gradient, row_of_slot).unflatten(0, (tokens, k)).sum(1).to(dtype)


def _permute_formula(saved: Any, gradient: Tensor) -> dict[str, Tensor]:
    if IS_2_10:
        operands = (saved.tokens, gradient, saved.indices, saved.result1)
        return {"tokens": torch.ops.npu.npu_moe_token_permute_grad(*operands)}
    tokens, k = len(saved.indices), saved.indices.shape[1:].numel()
    backward = torch.ops.npu.npu_moe_token_permute_grad_v2
    return {"tokens": backward(gradient, saved.result1, tokens, gradient.dtype, k)}


def _unpermute(
    rows: Tensor, row_of_slot: Tensor, probs: Tensor | None, padded: bool, shape: Any
) -> Tensor:
    _check_tokens(rows, padded)
    require(row_of_slot.dtype == torch.int32, "npu_moe_token_unpermute: the index must be int32")
    require(row_of_slot.dim() == 1, "npu_moe_token_unpermute: the index must be 1-D")
    slots = _rows_of_slots(rows, row_of_slot)
    if probs is None:
        return slots.to(rows.dtype)
    require(probs.dtype in FLOATS, f"npu_moe_token_unpermute: probs cannot be {probs.dtype}")
    return (slots.unflatten(0, probs.shape) * probs.float()[..., None]).sum(1).to(rows.dtype)


def _unpermute_backward(
    rows: Tensor, gradient: Tensor, row_of_slot: Tensor, probs: Tensor | None, *_: Any
) -> tuple[Tensor, Tensor]:
    weights = gradient.new_ones(len(gradient), 1) if probs is None else probs
    spread = gradient.float()[:, None] * weights.float()[..., None]
    for_rows = rows.new_zeros(len(rows) + 1, rows.shape[1]).index_copy(
        0, row_of_slot.long().clamp(max=len(rows)), spread.flatten(0, 1).to(rows)
    )
    slots = _rows_of_slots(rows, row_of_slot).unflatten(0, weights.shape)
    return for_rows[:-1], (slots * gradient.float()[:, None]).sum(-1).to(weights.dtype)


def _unpermute_formula(saved: Any, gradient: Tensor) -> dict[str, Tensor]:
    rows, probs = torch.ops.npu.npu_moe_token_unpermute_grad(
        saved.permuted_tokens, gradient, saved.sorted_indices, saved.probs
    )
    return {"permuted_tokens": rows, "probs": probs}


define(
    "npu_moe_token_permute(Tensor tokens, Tensor indices, int? num_out_tokens=None, "
    "bool padded_mode=False) -> (Tensor, Tensor)",
    _permute,
    gradient=Gradient(_permute_formula, saves=("indices", "result1", *["tokens"] * IS_2_10)),
)
if IS_2_10:
    define(
        "npu_moe_token_permute_grad(Tensor tokens, Tensor grad_permuted_tokens, Tensor indices, "
        "Tensor sorted_indices, bool padded_mode=False) -> Tensor",
        lambda tokens, gradient, indices, row_of_slot, padded: _permute_backward(
            gradient, row_of_slot, len(tokens), tokens.dtype, indices.shape[1:].numel(), padded
        ),
    )
else:
    define(
        "npu_moe_token_permute_grad_v2(Tensor grad_permuted_tokens, Tensor sorted_indices, "
        "SymInt tokens_size_0, ScalarType tokens_dtype, SymInt num_topK, bool padded_mode=False) "
        "-> Tensor",
        _permute_backward,
    )
define(
    "npu_moe_token_unpermute(Tensor permuted_tokens, Tensor sorted_indices, Tensor? probs=None, "
    "bool padded_mode=False, int[]? restore_shape=None) -> Tensor",
    _unpermute,
    gradient=Gradient(_unpermute_formula, saves=("permuted_tokens", "sorted_indices", "probs")),
)
define(
    "npu_moe_token_unpermute_grad(Tensor permuted_tokens, Tensor grad_unpermuted_tokens, "
    "Tensor sorted_indices, Tensor? probs=None, bool padded_mode=False, "
    "int[]? restore_shape=None) -> (Tensor, Tensor)",
    _unpermute_backward,
)


def _map_shapes(tokens: Tensor, routing_map: Tensor, **options: Any) -> tuple[Any, ...]:
    asked, probs = options["num_out_tokens"], options["probs"]
    step = routing_map.shape[options["drop_and_pad"]]
    rows = (len(tokens) if asked is None else asked) // step * step
    return (
        tokens.new_empty(rows, tokens.shape[1]),
        None if probs is None else probs.new_empty(rows),
        tokens.new_empty(rows, dtype=torch.int32),
    )


def _permute_by_map(tokens: Tensor, routing_map: Tensor, **options: Any) -> tuple[Any, ...]:
    """After ops-transformer's moe/moe_token_permute_with_routing_map."""
    _check_tokens(tokens, False)
    probs, count = options["probs"], len(_map_shapes(tokens, routing_map, **options)[0])
    require(routing_map.dtype in (torch.bool, torch.int8), "routing_map must be bool or int8")
    require(len(routing_map) == len(tokens), "routing_map needs one row for each token")
    require(probs is None or probs.dtype == tokens.dtype, "probs must have the tokens' dtype")
    require(count <= routing_map.numel(), "num_out_tokens is more than tokens times experts")
    by_expert = routing_map.t().bool()
    if options["drop_and_pad"]:
        order = by_expert.argsort(dim=1, descending=True, stable=True)[:, : count // len(by_expert)]
        row_probs = None if probs is None else probs.t().gather(1, order).flatten()
        return tokens[order.flatten()], row_probs, order.flatten().int()
    k = count // len(tokens)
    # A card does not check this, and gives wrong rows.
    require((by_expert.sum(0) == k).all(), f"every token must go to {k} experts")
    require(k <= 512, "at most 512 experts for a token")
    token_of_row = by_expert.nonzero()[:, 1]
    row_probs = None if probs is None else probs.t()[by_expert]
    return tokens[token_of_row], row_probs, token_of_row.argsort(stable=True).int()


def _map_backward_shapes(rows: Tensor, probs: Tensor | None, *others: Any) -> tuple[Any, ...]:
    experts, tokens = others[2:4]
    for_probs = None if probs is None else probs.new_zeros(tokens, experts)
    return rows.new_zeros(tokens, rows.shape[1]), for_probs


def _map_backward(rows: Tensor, probs: Tensor | None, *others: Any) -> tuple[Any, ...]:
    index, routing_map, experts, tokens, padded = others
    require(probs is None or probs.dtype == rows.dtype, "the two gradients differ in dtype")
    for_tokens, for_probs = _map_backward_shapes(rows, probs, *others)
    if padded:
        if probs is not None:
            for_probs.t().scatter_(1, index.view(experts, -1).long(), probs.view(experts, -1))
        return for_tokens.float().index_add(0, index, rows.float()).to(rows.dtype), for_probs
    if probs is not None:
        for_probs.t()[routing_map.t().bool()] = probs
    k = len(rows) // tokens
    return _permute_backward(rows, index, tokens, rows.dtype, k, False), for_probs


def _map_formula(saved: Any, rows: Tensor, probs: Tensor | None) -> dict[str, Tensor]:
    tokens, experts = saved.routing_map.shape
    found = torch.ops.npu.npu_moe_token_permute_with_routing_map_grad(
        rows, probs, saved.result2, saved.routing_map, experts, tokens, saved.drop_and_pad
    )
    return dict(zip(("tokens", "probs"), found, strict=True))


define(
    "npu_moe_token_permute_with_routing_map(Tensor tokens, Tensor routing_map, *, "
    "Tensor? probs=None, int? num_out_tokens=None, bool drop_and_pad=False) "
    "-> (Tensor, Tensor, Tensor)",
    _permute_by_map,
    shapes=_map_shapes,
    gradient=Gradient(_map_formula, ("routing_map", "result2"), outputs=(0, 1), optional=(1,)),
)
define(
    "npu_moe_token_permute_with_routing_map_grad(Tensor permuted_token_out_grad, "
    "Tensor? probs_grad, Tensor sorted_indices, Tensor routing_map, SymInt experts_num, "
    "SymInt tokens_num, bool drop_and_pad) -> (Tensor, Tensor)",
    _map_backward,
    shapes=_map_backward_shapes,
)
