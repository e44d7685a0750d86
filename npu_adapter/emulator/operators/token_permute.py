"""``npu_moe_token_permute``, ``npu_moe_token_unpermute`` and their backwards."""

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
