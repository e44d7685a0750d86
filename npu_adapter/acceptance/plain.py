"""Attention's reference, for the checks and the tests. It shares no code with the operator."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor


def band(queries: int, keys: int, before: int | None = None, after: int | None = 0) -> Tensor:
    """Hide keys more than `before` back or `after` ahead. The last query is at the last key."""
    back = torch.arange(keys - queries, keys)[:, None] - torch.arange(keys)
    anywhere = queries + keys
    too_early = back > (anywhere if before is None else before)
    return too_early | (-back > (anywhere if after is None else after))


def probabilities(
    query: Tensor,
    key: Tensor,
    hidden: Tensor | None = None,
    bias: Tensor | None = None,
    sink: Tensor | None = None,
    scale: float | None = None,
    softcap: float | None = None,
) -> Tensor:
    """``[s, b, n, d]`` to ``[b, n, sq, sk]``."""
    key = key.repeat_interleave(query.shape[2] // key.shape[2], 2)
    scale = query.shape[-1] ** -0.5 if scale is None else scale
    scores = torch.einsum("qbnd,kbnd->bnqk", query, key) * scale
    if softcap:
        scores = (scores / softcap).tanh() * softcap
    if bias is not None:
        scores = scores + bias
    weights = (scores if hidden is None else scores.masked_fill(hidden, -torch.inf)).exp()
    total = weights.sum(-1, keepdim=True) + (0 if sink is None else sink.exp()[:, None, None])
    return weights / total.masked_fill(total == 0, 1)  # A query that sees no key gives zeros.


def mix(weights: Tensor, value: Tensor) -> Tensor:
    value = value.repeat_interleave(weights.shape[1] // value.shape[2], 2)
    return torch.einsum("bnqk,kbnd->qbnd", weights, value)


def attention(
    query: Tensor, key: Tensor, value: Tensor, hidden: Tensor | None = None, **options: Any
) -> Tensor:
    """`options` are those of `probabilities`."""
    return mix(probabilities(query, key, hidden, **options), value)
