"""The references: each formula once more in plain torch, sharing no code with the operators."""

from __future__ import annotations

import torch
from torch import Tensor

EPS = 1e-5


def rms_norm(x: Tensor, weight: Tensor) -> Tensor:
    return x * (x.square().mean(-1, keepdim=True) + EPS).rsqrt() * weight


def layer_norm(x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    return rms_norm(x - x.mean(-1, keepdim=True), weight) + bias


def swiglu(x: Tensor) -> Tensor:
    gate, linear = x.chunk(2, -1)
    return gate * gate.sigmoid() * linear


def rotate(x: Tensor, cos: Tensor, sin: Tensor, interleaved: bool = False) -> Tensor:
    index = torch.arange(width := x.shape[-1])
    partner = index ^ 1 if interleaved else (index + width // 2) % width
    return x * cos + x[..., partner] * (index - partner).sign() * sin


def band(queries: int, keys: int, before: int | None = None) -> Tensor:
    """Hide later keys, and those more than `before` back. The last query is at the last key."""
    back = torch.arange(keys - queries, keys)[:, None] - torch.arange(keys)
    return (back < 0) | (back > (keys if before is None else before))


def probabilities(
    query: Tensor,
    key: Tensor,
    hidden: Tensor | None = None,
    bias: Tensor | None = None,
    sink: Tensor | None = None,
) -> Tensor:
    """``[s, b, n, d]`` to ``[b, n, sq, sk]``."""
    key = key.repeat_interleave(query.shape[2] // key.shape[2], 2)
    scores = torch.einsum("qbnd,kbnd->bnqk", query, key) * query.shape[-1] ** -0.5
    weights = (scores if bias is None else scores + bias).exp()
    if hidden is not None:
        weights = weights * ~hidden
    total = weights.sum(-1, keepdim=True) + (0 if sink is None else sink.exp()[:, None, None])
    return weights / total.clamp_min(1e-100)


def mix(weights: Tensor, value: Tensor) -> Tensor:
    value = value.repeat_interleave(weights.shape[1] // value.shape[2], 2)
    return torch.einsum("bnqk,kbnd->qbnd", weights, value)


def attention(query: Tensor, key: Tensor, value: Tensor, hidden: Tensor | None = None) -> Tensor:
    return mix(probabilities(query, key, hidden), value)
