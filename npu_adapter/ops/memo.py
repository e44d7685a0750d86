"""Results derived from a tensor that every layer is handed: computed once, freed with it."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Sequence
from typing import Any, TypeVar

import torch
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from npu_adapter import torch_compat

T = TypeVar("T")

_MOST_PER_TENSOR = 8

# By storage, since activation recomputation hands each layer a detached alias.
_results: WeakIdKeyDictionary = WeakIdKeyDictionary()


def derived(
    source: Tensor, purpose: Hashable, compute: Callable[[], T], *, also: Sequence[Tensor] = ()
) -> T:
    """Return `compute()`, remembered until `source` is freed or an input is changed in place.

    `also` names further inputs. The result must not be a view of `source`, which it would keep
    alive for ever.
    """
    inputs = (source, *also)
    if any(tensor.is_inference() or tensor.requires_grad for tensor in inputs):
        return compute()  # The first has no version counter; the second needs a graph each time.
    owner = source.untyped_storage()
    known: dict[Hashable, Any] = _results.setdefault(owner, {})
    key = (purpose, *map(_identity, inputs), torch.is_inference_mode_enabled())
    entry = known.pop(key, None)
    if entry is None:
        # Holding the other storages keeps their ids from being reused.
        entry = compute(), [s for tensor in also if (s := tensor.untyped_storage()) is not owner]
    known[key] = entry
    if len(known) > _MOST_PER_TENSOR:
        del known[next(iter(known))]
    return entry[0]


def _identity(tensor: Tensor) -> Hashable:
    place = id(tensor.untyped_storage()), tensor.storage_offset(), tensor.stride()
    return place, tensor.shape, tensor.dtype, torch_compat.version_counter(tensor)
