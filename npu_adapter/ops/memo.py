"""Results derived from a tensor that every layer is handed: computed once, freed with it."""

from __future__ import annotations

from collections.abc import Callable, Hashable
from typing import Any, TypeVar

import torch
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

T = TypeVar("T")

_MOST_PER_TENSOR = 8

# By storage, since activation recomputation hands each layer a detached alias.
_results: WeakIdKeyDictionary = WeakIdKeyDictionary()


def derived(source: Tensor, purpose: Hashable, compute: Callable[[], T]) -> T:
    """Return `compute()`, remembered until `source` is changed in place or freed.

    The result must not be a view of `source`, which it would keep alive for ever.
    """
    if source.is_inference() or source.requires_grad:
        return compute()  # The first has no version counter; the second needs a graph each time.
    known: dict[Hashable, Any] = _results.setdefault(source.untyped_storage(), {})
    key = (purpose, identity(source), torch.is_inference_mode_enabled())
    if key not in known:
        if len(known) == _MOST_PER_TENSOR:
            del known[next(iter(known))]
        known[key] = compute()
    return known[key]


def identity(tensor: Tensor) -> Hashable:
    """Tell apart the views of one storage, and their states."""
    return tensor.storage_offset(), tensor.shape, tensor.stride(), tensor.dtype, tensor._version
