"""Quantized weights, shared by the micro-batches of one optimizer step.

A write through ``.data``, a flat buffer or a collective cannot be seen. So a weight is kept only
where the caller has said that a step's passes follow: by calling one of Megatron's schedules, or
by setting a layer's ``is_first_microbatch``, which is what refreshes TransformerEngine's cache.
"""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Hashable, Iterator
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary, WeakSet

from torch.optim.optimizer import register_optimizer_step_post_hook

from npu_adapter.ops.fp8.recipes import Quantized
from npu_adapter.patching.in_call import swapped


class _Entry(NamedTuple):
    marks: Hashable
    quantized: Quantized


class KeptWeights:
    def __init__(self) -> None:
        self._entries: WeakKeyDictionary[Any, _Entry] = WeakKeyDictionary()
        #: The layers whose next training pass begins a step.
        self._announced: WeakSet[Any] = WeakSet()
        self._is_in_schedule = False

    @contextlib.contextmanager
    def in_schedule(self) -> Iterator[None]:
        self._entries.clear()
        try:
            with swapped(self, _is_in_schedule=True):
                yield
        finally:
            self._entries.clear()
            self._announced.clear()

    def announce(self, layer: Any) -> None:
        self.forget(layer)
        self._announced.add(layer)

    def forget(self, layer: Any) -> None:
        self._entries.pop(layer, None)

    def get(
        self,
        layer: Any,
        marks: Hashable,
        trains: bool,
        with_transpose: bool,
        quantize: Callable[[], Quantized],
    ) -> Quantized:
        """`marks` change with each write that can be seen.

        Outside a schedule, anything but another training pass on the same weights ends the step.
        Evaluation keeps nothing there, since no optimizer would end it.
        """
        entry, may_keep = self._entries.get(layer), trains or self._is_in_schedule
        is_current = may_keep and entry is not None and entry.marks == marks
        if entry and is_current and not (with_transpose and entry.quantized.columns is None):
            return entry.quantized
        del entry
        self.forget(layer)
        quantized = quantize()
        if self._is_in_schedule or (trains and layer in self._announced):
            self._announced.discard(layer)
            if not layer.disable_parameter_transpose_cache:
                _watch_optimizers()
                self._entries[layer] = _Entry(marks, quantized)
        return quantized

    def after_step(self, *_: Any) -> None:
        self._entries.clear()


kept = KeptWeights()


@functools.cache
def _watch_optimizers() -> None:
    """Megatron's optimizers each step one of torch's."""
    register_optimizer_step_post_hook(kept.after_step)
