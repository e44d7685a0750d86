"""The permutations of tokens, by indices and by a routing map, and their backwards."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from npu_adapter.emulator.chips import A5
from npu_adapter.emulator.operators.definition import FLOATS, Gradient, define
from npu_adapter.emulator.operators.pages import BEFORE_A5, Page, transformer_page
from npu_adapter.emulator.release import IS_2_10


def _page(name: str, revision: str = "11af889") -> Page:
    return transformer_page(f"npu_{name}", revision, f"moe/{name}", name.title().replace("_", ""))


_PERMUTE, _UNPERMUTE = _page("moe_token_permute"), _page("moe_token_unpermute")
_UNPERMUTE_GRAD = _page("moe_token_unpermute_grad", "07d90f5")
_BY_MAP = _page("moe_token_permute_with_routing_map")
_BY_MAP_GRAD = _page("moe_token_permute_with_routing_map_grad")
# An A5 runs this in place of the unpermutation.
_FINALIZE = _page("moe_finalize_routing_v2")
# Newer pages drop these limits, which older releases of CANN still have.
_OLD_PERMUTE, _OLD_PERMUTE_GRAD, _OLD_BY_MAP = (
    Page(f"npu_{name}", "hicann/ops-transformer", "c29bc10", f"moe/{name}/README.md")
    for name in (
        "moe_token_permute",
        "moe_token_permute_grad",
        "moe_token_permute_with_routing_map",
    )
)
_OLD_BY_MAP_CHECKS = replace(
    _OLD_BY_MAP, path="moe/moe_token_permute_with_routing_map/op_host/op_api"
)
# The kernels sort in float32.
_SORTED_BELOW = 2**24 - 1
_MIXED = (torch.bfloat16, torch.float32)


def _check_tokens(page: Page, tokens: Tensor, padded_mode: bool) -> None:
    page.require(tokens.dim() == 2, "it takes 2-D tokens")
    page.require(tokens.dtype in FLOATS, f"it does not support {tokens.dtype}")
    page.require(not padded_mode, "it does not support padded_mode")


def _check_top_k(page: Page, k: int) -> None:
    page.require(k <= 512, "at most 512 experts for a token", on=BEFORE_A5)


def _check_slots(page: Page, rows: Tensor, row_of_slot: Tensor, probs: Tensor | None) -> None:
    """The pages ask for a row for each slot. The kernels skip a slot whose row is missing."""
    page.require(row_of_slot.dtype == torch.int32, "the index must be int32")
    page.require(row_of_slot.dim() == 1, "the index must be 1-D")
    _FINALIZE.require(rows.numel() and len(row_of_slot), "it takes no empty tensors", on=[A5])
    if probs is not None:
        page.require(probs.dtype in FLOATS, f"probs cannot be {probs.dtype}")
        page.require(
            probs.dim() == 2 and probs.numel() == len(row_of_slot), "probs must be [tokens, k]"
        )
        _check_top_k(page, probs.shape[1])


def _rows_of_slots(rows: Tensor, row_of_slot: Tensor) -> Tensor:
    """In float32. A slot whose row was dropped by ``num_out_tokens`` reads as zeros."""
    padded = torch.cat([rows.float(), rows.new_zeros(1, rows.shape[1]).float()])
    return padded[row_of_slot.long().clamp(max=len(rows))]


def _permute(tokens: Tensor, indices: Tensor, rows: int | None, padded: bool) -> tuple[Tensor, ...]:
    _check_tokens(_PERMUTE, tokens, padded)
    _PERMUTE.require(indices.dtype in (torch.int32, torch.int64), "it takes integer indices")
    _PERMUTE.require(indices.dim() in (1, 2), "indices must be 1-D or 2-D")
    _PERMUTE.require(len(indices) == len(tokens), "one row of indices for each token")
    _PERMUTE.require(indices.numel() < _SORTED_BELOW, f"fewer than {_SORTED_BELOW} indices")
    _PERMUTE.require(
        indices.is_meta or ((indices >= 0) & (indices < _SORTED_BELOW)).all(),
        f"indices must lie in [0, {_SORTED_BELOW})",
    )
    k = indices.shape[1:].numel()
    _check_top_k(_OLD_PERMUTE, k)
    slots = indices.flatten().argsort(stable=True)
    return tokens[slots[: rows or None] // k], slots.argsort().int()


def _permute_backward(
    gradient: Tensor, row_of_slot: Tensor, tokens: int, dtype: torch.dtype, k: int, padded: bool
) -> Tensor:
    _check_tokens(_OLD_PERMUTE_GRAD, gradient, padded)
    _check_top_k(_OLD_PERMUTE_GRAD, k)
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
    _check_tokens(_UNPERMUTE, rows, padded)
    _check_slots(_UNPERMUTE, rows, row_of_slot, probs)
    slots = _rows_of_slots(rows, row_of_slot)
    if probs is None:
        return slots.to(rows.dtype)
    return (slots.unflatten(0, probs.shape) * probs.float()[..., None]).sum(1).to(rows.dtype)


def _unpermute_backward(
    rows: Tensor, gradient: Tensor, row_of_slot: Tensor, probs: Tensor | None, padded: bool, _: Any
) -> tuple[Tensor, Tensor]:
    _check_tokens(_UNPERMUTE_GRAD, rows, padded)
    _check_slots(_UNPERMUTE_GRAD, rows, row_of_slot, probs)
    _UNPERMUTE_GRAD.require(gradient.dtype == rows.dtype, "the gradient must have the rows' dtype")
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
    _check_tokens(_BY_MAP, tokens, False)
    _BY_MAP.require(
        routing_map.dtype in (torch.bool, torch.int8), "routing_map must be bool or int8"
    )
    _BY_MAP.require(
        routing_map.dim() == 2 and len(routing_map) == len(tokens),
        "routing_map needs one row for each token",
    )
    if probs is not None:
        _BY_MAP.require(probs.numel() == routing_map.numel(), "probs must be like routing_map")
        _OLD_BY_MAP_CHECKS.require(probs.dtype == tokens.dtype, "probs must have the tokens' dtype")
    asked = len(tokens) if asked is None else asked
    _BY_MAP.require(
        0 <= asked <= routing_map.numel(), "num_out_tokens is not from 0 to tokens times experts"
    )
    step = routing_map.shape[options["drop_and_pad"]]
    rows = asked // step * step
    if options["drop_and_pad"]:
        _BY_MAP.require(len(tokens) < _SORTED_BELOW, f"fewer than {_SORTED_BELOW} tokens")
    else:
        _BY_MAP.require(rows // step < 512, "fewer than 512 experts for a token")
        _BY_MAP.require(rows < _SORTED_BELOW, f"fewer than {_SORTED_BELOW} rows")
    return (
        tokens.new_empty(rows, tokens.shape[1]),
        None if probs is None else probs.new_empty(rows),
        tokens.new_empty(rows, dtype=torch.int32),
    )


def _permute_by_map(tokens: Tensor, routing_map: Tensor, **options: Any) -> tuple[Any, ...]:
    probs, count = options["probs"], len(_map_shapes(tokens, routing_map, **options)[0])
    by_expert = routing_map.t().bool()
    if options["drop_and_pad"]:
        order = by_expert.argsort(dim=1, descending=True, stable=True)[:, : count // len(by_expert)]
        row_probs = None if probs is None else probs.t().gather(1, order).flatten()
        return tokens[order.flatten()], row_probs, order.flatten().int()
    k = count // len(tokens)
    # A card does not check this, and gives wrong rows.
    _OLD_BY_MAP.require((by_expert.sum(0) == k).all(), f"every token must go to {k} experts")
    token_of_row = by_expert.nonzero()[:, 1]
    row_probs = None if probs is None else probs.t()[by_expert]
    return tokens[token_of_row], row_probs, token_of_row.argsort(stable=True).int()


def _map_backward_shapes(rows: Tensor, probs: Tensor | None, *others: Any) -> tuple[Any, ...]:
    index, _, experts, tokens, padded = others
    _check_tokens(_BY_MAP_GRAD, rows, False)
    _BY_MAP_GRAD.require(rows.numel(), "it takes no empty gradient")
    _BY_MAP_GRAD.require(
        index.dtype == torch.int32 and index.shape == rows.shape[:1], "one int32 index for each row"
    )
    _BY_MAP_GRAD.require(padded or len(rows) // tokens <= 512, "at most 512 experts for a token")
    _BY_MAP_GRAD.require(
        probs is None or probs.dtype == rows.dtype or (rows.dtype, probs.dtype) == _MIXED,
        "the two gradients differ in dtype",
    )
    for_probs = None if probs is None else probs.new_zeros(tokens, experts)
    return rows.new_zeros(tokens, rows.shape[1]), for_probs


def _map_backward(rows: Tensor, probs: Tensor | None, *others: Any) -> tuple[Any, ...]:
    index, routing_map, experts, tokens, padded = others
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
