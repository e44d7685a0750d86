"""Sorts tokens by expert, and sums the experts' results back into token order."""

from __future__ import annotations

import torch
import torch_npu
from torch import Tensor

from npu_adapter.ops.fallback import falls_back, why_not_kernel_input


def permute(
    tokens: Tensor, routing_map: Tensor, probs: Tensor | None, padded: bool
) -> tuple[Tensor, Tensor | None, Tensor] | None:
    """Return the rows, their probabilities and `row_of_slot`; or None if the kernel cannot serve.

    `routing_map` and `probs` are [tokens, experts]. `row_of_slot` is [tokens, k], and tells which
    row each of a token's k copies became.
    """
    if not len(tokens) or falls_back("npu_moe_token_permute", _why_not(tokens, padded)):
        return None
    fewest, most = torch.stack(routing_map.sum(1).aminmax()).tolist()
    uneven = "tokens go to different numbers of experts" if not 0 < fewest == most else None
    if falls_back("npu_moe_token_permute", uneven):
        return None
    experts = routing_map.float().topk(most).indices
    rows, row_of_slot = torch_npu.npu_moe_token_permute(tokens.contiguous(), experts)
    if probs is not None:
        chosen = probs.gather(1, experts).flatten()
        probs = torch.empty_like(chosen).scatter(0, row_of_slot.long(), chosen)
    return rows, probs, row_of_slot.view_as(experts)


def unpermute(rows: Tensor, row_of_slot: Tensor) -> Tensor:
    """Sum each token's rows."""
    if falls_back("npu_moe_token_unpermute", _why_not(rows, padded=False)):
        return rows[row_of_slot.long()].sum(1)
    # Without weights, the kernel would not sum.
    ones = rows.new_ones(row_of_slot.shape)
    return torch_npu.npu_moe_token_unpermute(rows.contiguous(), row_of_slot.flatten(), ones)


def token_of_row(row_of_slot: Tensor) -> Tensor:
    """Convert to the index that Megatron's own permutation returns."""
    return row_of_slot.flatten().argsort() // row_of_slot.shape[1]


def _why_not(tokens: Tensor, padded: bool) -> str | None:
    if padded:
        return "padding to a capacity is not verified for the kernel"
    if tokens.dtype != torch.bfloat16:
        return f"the kernel is verified for bfloat16 only, and the input is {tokens.dtype}"
    return why_not_kernel_input(tokens)
