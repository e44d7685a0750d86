"""Watches one rank's steps, and works out from a few micro-batches what all of them would do."""

from __future__ import annotations

import contextlib
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator
from typing import Any

import torch

from npu_adapter import emulator
from npu_adapter.emulator.shapes import WITH_COLLECTIVE, Collective, Work
from npu_adapter.errors import AdapterError
from npu_adapter.ops.fallback import fallbacks
from npu_adapter.planning.memory import Memory

#: The first step, a steady one, and one with fewer micro-batches.
MOST_STEPS = 3
_MOST_REPEATS = 16
# Attention's softmax costs as much for a narrower head as for one of this size.
_FULL_HEAD = 128
_GROUPED = "npu_grouped_matmul"
_ONCE_A_STEP = ("data parallel", "embedding")

# By ("work", field), ("kernel", name), ("fallback", operator, reason), or (figure, kind, group,
# ranks). Those figures are "calls" and "bytes"; "covered", the bytes that travel under matmuls; and
# "cover", the seconds of those matmuls.
Counts = Counter[tuple[Any, ...]]


class Finished(BaseException):
    """Ends the script, past any ``except Exception`` of its own."""


class Steps:
    def __init__(self, progress: Callable[[str], None]) -> None:
        self.layout: dict[str, Any] = {}
        self.memory = Memory()
        self._progress = progress
        self._depth = 0
        self._work: dict[str, float] = defaultdict(float)
        #: The collectives under way, each with the bytes that no matmul has covered yet.
        self._flights: dict[object, tuple[tuple[Any, ...], int]] = {}
        self._once: dict[Any, float] = defaultdict(float)
        self._is_in_once = False
        self._traffic: dict[Any, float] = defaultdict(int)
        self._ends: list[Counts] = []
        self._in_schedule: Counts = Counter()
        self._micro_batches: list[int] = []
        self._can_shrink = False
        self._optimizers: list[int] = []
        self._repeats = 0

    def launch(self, work: Work) -> None:
        for name, amount in _amounts(work).items():
            self._work[name] += amount
            if self._is_in_once:
                self._once["work", name] += amount
        if work.flops and self._flights:
            self._cover(work)
        if len(self._ends) == 1:
            self.memory.sample()

    def collective(self, collective: Collective) -> Callable[[], None]:
        kind, group, ranks, size = collective
        self._traffic["calls", kind, group, ranks] += 1
        self._traffic["bytes", kind, group, ranks] += size
        flight = object()
        if not _is_once(("bytes", kind, group)):
            self._flights[flight] = (kind, group, ranks), size

        def ended() -> None:
            self._flights.pop(flight, None)

        return ended

    def _cover(self, matmul: Work) -> None:
        for key in {key for key, _ in self._flights.values()}:
            self._traffic[("cover", *key)] += matmul.seconds
        for flight, (key, size) in self._flights.items():
            self._traffic[("covered", *key)] += size
            self._flights[flight] = key, 0
        if matmul.operator in WITH_COLLECTIVE:  # The last one was its own.
            self._flights.popitem()

    @contextlib.contextmanager
    def in_schedule(self, enough: int, unit: int) -> Iterator[int]:
        """Yield the number of micro-batches to run in this step."""
        self._can_shrink = enough > unit
        self._micro_batches.append(unit if len(self._ends) == 2 else enough)
        before = self._totals()
        self._once.clear()
        yield self._micro_batches[-1]
        self._in_schedule = self._totals() - before - Counter(self._once)

    def once_a_step(self, original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        """The schedule reduces the gradients too, which is no micro-batch's work."""
        was, self._is_in_once = self._is_in_once, True
        try:
            return original(*args, **kwargs)
        finally:
            self._is_in_once = was

    def around_step(self, original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        self._depth += 1
        try:
            result = original(*args, **kwargs)
        finally:
            self._depth -= 1
        self._stepped(args[0])
        return result

    def after_torch_step(self, optimizer: torch.optim.Optimizer, *call: Any) -> None:
        self.memory.optimizers[id(optimizer)] = optimizer
        self._stepped(optimizer)

    def record(self) -> dict[str, Any]:
        """What a steady step does for each micro-batch, and what it does once."""
        first, second, *third = self._ends
        steady, ran = second - first, self._micro_batches or [1]
        if third:
            smaller = third[0] - second
            each = {key: (steady[key] - smaller[key]) / (ran[-2] - ran[-1]) for key in steady}
            count = ran[-2]
        else:
            inside = self._in_schedule if self._micro_batches else steady
            count = ran[-1]
            each = {key: total / count for key, total in inside.items() if not _is_once(key)}
        # Something that only the steady step did, such as a log line, is no micro-batch's.
        each = {key: max(0, value) for key, value in each.items()}
        rows = [[key, each.get(key, 0), steady[key] - count * each.get(key, 0)] for key in steady]
        links = {(key[2], frozenset(key[3])) for key in self._traffic}
        return {**self.layout, **self.memory.record(), "counts": rows, "communicators": len(links)}

    def _stepped(self, optimizer: object) -> None:
        """A training step ends with the last optimizer to step before any does so again."""
        if self._depth:
            return
        if id(optimizer) not in self._optimizers and not self._repeats:
            self._optimizers.append(id(optimizer))
            self._ends.clear()
        else:
            self._repeats += 1
        if self._repeats > _MOST_REPEATS * len(self._optimizers):
            raise AdapterError(
                "the script's optimizers do not take turns, so a plan cannot tell where a training "
                "step ends. Step each of them once in every training step."
            )
        if id(optimizer) != self._optimizers[-1]:
            return
        self._ends.append(self._totals())
        self._progress(f"step {len(self._ends)}")
        if len(self._ends) == 1:
            self.memory.after_first_step()
        elif len(self._ends) == 2:
            self.memory.after_steady_step()
        if len(self._ends) == (MOST_STEPS if self._can_shrink else 2):
            raise Finished

    def _totals(self) -> Counts:
        totals = Counter(self._traffic)
        totals.update({("work", name): n for name, n in self._work.items()})
        usage = emulator.usage()
        totals["work", "waits"] = usage.syncs.total()
        launches = usage.launches.items()
        totals.update({("kernel", name): n for name, n in launches if name.startswith("npu_")})
        totals.update({("fallback", *key): calls for key, calls in fallbacks.items()})
        return totals


def _amounts(work: Work) -> dict[str, float]:
    amounts = {name: getattr(work, name) for name in ("launches", "matmul_seconds", "seconds")}
    if work.head_size:
        amounts["vector_seconds"] = work.seconds * max(1, _FULL_HEAD / work.head_size)
    elif not work.flops:
        amounts["vector_seconds"] = work.seconds
    else:
        amounts["expert_seconds" if work.operator == _GROUPED else "cube_seconds"] = work.seconds
    return amounts


def _is_once(key: tuple[Any, ...]) -> bool:
    return key[0] in ("calls", "bytes") and any(name in key[2] for name in _ONCE_A_STEP)
