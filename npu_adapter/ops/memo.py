"""Results derived from a tensor that every layer is handed: computed once for each micro-batch.

No change of a tensor can be detected for sure: a collective, ``.data`` and NumPy leave its version
as it was. So nothing is remembered from one micro-batch to the next, or outside of one, except
what comes from the tables that `mark_constant` was given.
"""

from __future__ import annotations

import contextlib
import functools
import threading
from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, TypeVar

import torch
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from npu_adapter import torch_compat

T = TypeVar("T")

_MOST_PER_CONSTANT = 8


@dataclass(eq=False)
class MicroBatch:
    """One forward pass. Whatever recomputes a part of it later holds this, and enters it again.

    Attributes:
        documents: Where the documents of each sample end, if that is known without a mask.
        results: By storage, since recomputation hands each layer a detached alias.
        is_over: The forward pass has ended, so the caller may have refilled its buffers.
    """

    documents: tuple[tuple[int, ...], ...] | None = None
    results: WeakIdKeyDictionary = field(default_factory=WeakIdKeyDictionary)
    is_over: bool = False


class _Thread(threading.local):
    batch: MicroBatch | None = None


_thread = _Thread()
_constants: WeakIdKeyDictionary = WeakIdKeyDictionary()
#: The micro-batch that this thread is in. Every module's call asks, so it is no Python function.
current: Callable[[], MicroBatch | None] = functools.partial(getattr, _thread, "batch")


@contextlib.contextmanager
def micro_batch(documents: tuple[tuple[int, ...], ...] | None = None) -> Iterator[None]:
    """Start with nothing remembered. The documents of an enclosing micro-batch still hold."""
    outer = current()
    batch = MicroBatch(documents or (outer.documents if outer else None))
    try:
        with _entered(batch):
            yield
    finally:
        batch.is_over = True


def in_this_micro_batch(function: Callable[..., T]) -> Callable[..., T]:
    """Bind `function` to the current micro-batch, for a later call on any thread."""
    batch = current()

    def bound(*args: Any, **kwargs: Any) -> T:
        with _entered(batch):
            return function(*args, **kwargs)

    return bound if batch else function


@contextlib.contextmanager
def _entered(batch: MicroBatch | None) -> Iterator[None]:
    outer, _thread.batch = _thread.batch, batch
    try:
        yield
    finally:
        _thread.batch = outer


def mark_constant(table: Tensor) -> None:
    """Nobody refills `table`, so what is derived from it may live as long as it does."""
    _constants.setdefault(table.untyped_storage(), {})


def derived(
    source: Tensor, purpose: Hashable, compute: Callable[[], T], *, also: Sequence[Tensor] = ()
) -> T:
    """Return `compute()`, remembered for this micro-batch. `also` names further inputs.

    `compute` must not communicate, and its result must not be a view of `source`.
    """
    if source.requires_grad or (also and any(tensor.requires_grad for tensor in also)):
        return compute()  # It needs a graph each time.
    inputs = (source, *also)
    owner, batch = source.untyped_storage(), current()
    known = None if also else _constants.get(owner)
    is_constant = known is not None
    if known is None:
        if batch is None:
            return compute()
        known = batch.results.setdefault(owner, {})
    key = (purpose, *map(_identity, inputs), torch.is_inference_mode_enabled())
    versions = list(map(_version, inputs))
    entry = known.pop(key, None)
    recomputing = not is_constant and batch is not None and batch.is_over
    if entry is None or (entry[1] != versions and not recomputing):
        # Holding the other storages keeps their ids from being reused.
        others = [s for tensor in also if (s := tensor.untyped_storage()) is not owner]
        entry = compute(), versions, others
    known[key] = entry
    if is_constant and len(known) > _MOST_PER_CONSTANT:
        del known[next(iter(known))]
    return entry[0]


def once(source: Tensor, purpose: Hashable, compute: Callable[[], T]) -> T:
    """Call `compute`, which may communicate, in the first layer that is handed `source`.

    Only the order of calls decides when it runs, and that is the same on every rank. A version is
    not: the rank that fills a buffer and broadcasts it is the only one that sees it change.
    """
    if (batch := current()) is None:
        return compute()
    known = batch.results.setdefault(source.untyped_storage(), {})
    key = purpose, _identity(source)
    if key not in known:
        known[key] = compute(), _version(source)
    result, version = known[key]
    if version != _version(source) and not batch.is_over:
        raise RuntimeError(
            "The attention mask was changed in place between two layers, but it is read once for "
            "each micro-batch. Give the later layer a new tensor."
        )
    return result


def _identity(tensor: Tensor) -> Hashable:
    place = id(tensor.untyped_storage()), tensor.storage_offset(), tensor.stride()
    return place, tensor.shape, tensor.dtype


def _version(tensor: Tensor) -> int | None:
    return None if tensor.is_inference() else torch_compat.version_counter(tensor)
