"""The keys that the queries of one run do not see."""

from __future__ import annotations

import torch
from torch import Tensor


def seen_by(rows: int, keys: int, device: torch.device) -> Tensor:
    """How many keys causality leaves each query, as a column."""
    return torch.arange(keys - rows + 1, keys + 1, dtype=torch.int32, device=device)[:, None]


def beyond(seen: Tensor, size: int) -> Tensor:
    return torch.arange(size, dtype=torch.int32, device=seen.device) >= seen


def hidden(seen: Tensor, keys: int, indices: Tensor | None = None) -> Tensor:
    """``[rows, keys]``. What a row of `indices` holds after its first `seen` places is ignored."""
    future = beyond(seen, keys)
    if indices is None:
        return future
    indices = indices[:, :keys]
    chosen = torch.where(beyond(seen, indices.shape[1]), indices[:, :1], indices)
    # A card scatters long rows of bool on its AI CPU.
    unchosen = torch.ones(future.shape, dtype=torch.int8, device=seen.device)
    return unchosen.scatter_(1, chosen.clamp(0, keys - 1).long(), 0).bool().logical_or_(future)
