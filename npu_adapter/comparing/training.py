"""Compares the parameters: their weights, their gradients, and what the optimizer does to them."""

from __future__ import annotations

import math
import re
from collections import defaultdict
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from npu_adapter.comparing import places, sketches
from npu_adapter.comparing.files import Field, Step
from npu_adapter.comparing.findings import Finding, Limits, Tally, judge, percent

_SAME_WEIGHTS = (
    "One seed gives other weights on another kind of device or in another layout. Save a "
    "checkpoint once and --load it on both sides, or pass --use-cpu-initialization and one --seed "
    "to both."
)
_GRADIENT, _WEIGHT, _BEFORE, _AFTER, _ROUNDING = range(5)
#: Only elements whose gradients agree so well can show whether their updates do.
_SAME_GRADIENT = 0.01
_BF16_ROUNDING = 2**-7


class Parameter(NamedTuple):
    shape: tuple[int, ...]
    #: A sketch of each whole copy that the ranks hold.
    copies: list[np.ndarray]

    @property
    def typical(self) -> float:
        return sketches.norm(self.copies[0]) / math.sqrt(math.prod(self.shape))


def assembled(step: Step, kind: str) -> dict[str, Parameter]:
    """`kind` is "weights" or "gradients"."""
    pieces = [piece for facts in step.facts for piece in facts[kind]]
    shapes, parts = {}, defaultdict[tuple[str, str], dict[tuple[str, int], list[np.ndarray]]](dict)
    for (name, shape, copy, part, count), sketch in zip(
        pieces, step.field(kind).values, strict=True
    ):
        shapes[name] = tuple(shape)
        parts[name, copy].setdefault((part, count), []).append(sketch)
    found = {name: Parameter(shapes[name], []) for name in sorted(shapes, key=_position)}
    for (name, _), own in parts.items():
        if sum(count for _, count in own) == math.prod(shapes[name]):
            for number in range(max(map(len, own.values()))):
                found[name].copies.append(
                    np.sum([s[number % len(s)] for s in own.values()], 0, float)
                )
    return found


def _position(name: str) -> tuple[tuple[int, int], str]:
    return places.position_of(name), name


def _module_of(parameter: str) -> str:
    return parameter.rpartition(".")[0] or parameter


def _common(
    first: dict[str, Parameter], second: dict[str, Parameter], tally: Tally
) -> Iterator[tuple[str, Parameter, Parameter]]:
    for name, wanted in first.items():
        if wanted.copies and name in second and second[name].copies:
            yield name, wanted, second[name]
        else:
            tally.note("Some parameters were not compared: their shards do not add up to a whole.")


def first_weights(first: Step, second: Step, limits: Limits, tally: Tally) -> Iterator[Finding]:
    theirs, ours = assembled(first, "weights"), assembled(second, "weights")
    for name in sorted(theirs | ours, key=_position):
        shapes = [side[name].shape if name in side else "absent" for side in (theirs, ours)]
        if shapes[0] != shapes[1]:
            detail = f"{name} is {shapes[0]} in the first job, and {shapes[1]} in the second"
            yield Finding("weights", _module_of(name), detail, (), "Build one model.", name)
    limit = limits.angle / 20
    for name, wanted, got in _common(theirs, ours, tally):
        for copy in got.copies:
            error = _relative(wanted.copies[0], copy)
            if tally.exceeds("weights", name, error / limit):
                detail = f"{name} is off by {percent(error)} before the first step"
                yield Finding("weights", _module_of(name), detail, (), _SAME_WEIGHTS, name)
                break


def _relative(first: np.ndarray, second: np.ndarray) -> float:
    size = max(sketches.norm(first), sketches.norm(second))
    return sketches.distance(first, second) / size if size else 0.0


def drift(first: Step, second: Step, tally: Tally) -> float:
    """How far the matrices are apart. Adam turns a gradient's rounding into whole steps."""
    both = _common(assembled(first, "weights"), assembled(second, "weights"), tally)
    return max((_relative(a.copies[0], b.copies[0]) for _, a, b in both if a.shape[1:]), default=0)


def gradients(first: Step, second: Step, limits: Limits, tally: Tally) -> Iterator[Finding]:
    """In the order of the backward pass."""
    theirs, ours = assembled(first, "gradients"), assembled(second, "gradients")
    for name in sorted(theirs.keys() ^ ours.keys(), key=_position, reverse=True):
        detail = f"only the {'first' if name in theirs else 'second'} job's optimizer has {name}"
        advice = "Give both optimizers the same parameters."
        yield Finding("gradients", _module_of(name), detail, (), advice, name)
    both = list(_common(theirs, ours, tally))
    largest = max(filter(math.isfinite, (wanted.typical for _, wanted, _ in both)), default=0)
    for name, wanted, got in reversed(both):
        # What is zero in theory, such as the gradient of a bias of the keys, is only rounding.
        beside = theirs.get(re.sub(r"bias$", "weight", name), wanted)
        floor = max(largest / 100, beside.typical if beside.copies else 0) * limits.angle
        size = math.prod(wanted.shape)
        copies = wanted.copies[0], *got.copies
        if all(sketches.norm(copy) / math.sqrt(size) <= floor < math.inf for copy in copies):
            continue
        # The few sums in a short vector can cancel by chance.
        chance = 1 + 8 / math.sqrt(size) + (16 / size) ** 2
        for copy in got.copies:
            own = Limits(limits.angle * chance, limits.size * chance)
            share, detail = judge(wanted.copies[0], copy, own)
            if tally.exceeds("gradients", name, share):
                patches = places.patches_for_gradient(name)
                detail = f"the gradient of {name} {detail}"
                yield Finding("gradients", _module_of(name), detail, patches, parameter=name)
                break


class Updates:
    """Follows the sampled elements from step to step."""

    def __init__(self, is_elementwise: bool, has_exact_state: bool, tally: Tally) -> None:
        self._tally = tally
        #: The share of an update that may differ although its gradients do not.
        self._slack = (5e-4 if has_exact_state else 0.02) if is_elementwise else 0.5
        #: How far each element's gradient, and the gradient norm, have been apart so far.
        self._apart = Field(np.zeros(0, np.int64), np.zeros(0))
        self._norms_apart = 0.0
        self._last: tuple[Field, Field] | None = None

    def arrived(self, first: Step, second: Step) -> Iterator[Finding]:
        """Did the last step's update reach the model, and every copy of it?"""
        weights = assembled(second, "weights")
        names = {sketches.first_sample(name): name for name in weights}
        lost: list[set[int]] = [set(), set()]
        for side, step, last in zip(lost, (first, second), self._last or (), strict=False):
            now = step.field("samples")
            found, then = last.find(now.at)
            if found.any():
                values, before, after = (
                    now.values[found, _WEIGHT],
                    then[:, _WEIGHT],
                    then[:, _AFTER],
                )
                # Any format has a nearer number than the one that stayed.
                stale = (values == before) & (
                    abs(after - values) > abs(after) * _BF16_ROUNDING + 1e-7
                )
                side |= set((now.at[found][stale] // sketches.SAMPLE_ROOM).tolist())
        for number in sorted(lost[1] - lost[0]):
            name = names[number * sketches.SAMPLE_ROOM]
            yield _in_optimizer(f"the last update of {name} did not reach the model", name)
        for name, (shape, copies) in weights.items():
            error = max((_relative(copies[0], copy) for copy in copies[1:]), default=0)
            if shape[1:] and self._tally.exceeds("optimizer", name, error / 1e-3):
                detail = f"the ranks' copies of {name} are {percent(error)} apart after a step"
                yield _in_optimizer(detail, name)

    def compare(self, first: Step, second: Step, limits: Limits) -> Iterator[Finding]:
        norms = [side.facts[0]["gradient_norm"] for side in (first, second)]
        if all(norms):
            apart = abs(norms[1] / norms[0] - 1)
            self._norms_apart = max(self._norms_apart, apart)
            if self._tally.exceeds("optimizer", "the gradient norm", apart / limits.size):
                yield _in_optimizer(f"the gradient norm is {norms[1]:.6g}, for {norms[0]:.6g}")
        wanted, got = first.field("samples").unique(), second.field("samples")
        self._last = wanted, got.unique()
        found, theirs = wanted.find(got.at)
        if not found.any():
            return
        at, theirs, ours = got.at[found], theirs.astype(float), got.values[found].astype(float)
        apart = self._gradients_apart(at, theirs[:, _GRADIENT], ours[:, _GRADIENT])
        updates = [side[:, _AFTER] - side[:, _BEFORE] for side in (theirs, ours)]
        rounding = theirs[:, _ROUNDING] + ours[:, _ROUNDING]
        # Weight decay also acts on how far the weights were apart.
        fixed = rounding * abs(theirs[:, _AFTER]) + abs(ours - theirs)[:, _BEFORE] / 20
        share = 3 * apart + 2 * self._norms_apart + self._slack + rounding
        numbers, groups = np.unique(at // sketches.SAMPLE_ROOM, return_inverse=True)
        # Momentum can cancel, which leaves one update far smaller than its error's cause.
        typical = np.sqrt(np.bincount(groups, updates[0] ** 2) / np.bincount(groups))[groups]

        def norms_of(values: np.ndarray) -> np.ndarray:
            return np.sqrt(np.bincount(groups, np.where(apart <= _SAME_GRADIENT, values, 0) ** 2))

        sizes, errors = norms_of(updates[0]), norms_of(updates[1] - updates[0])
        allowed = norms_of(share * np.maximum(abs(updates[0]), typical) + fixed)
        rows = dict(
            zip((numbers * sketches.SAMPLE_ROOM).tolist(), range(len(numbers)), strict=True)
        )
        for name in assembled(first, "weights"):
            row = rows.get(sketches.first_sample(name))
            if row is None or not self._tally.exceeds(
                "optimizer", name, errors[row] / max(allowed[row], 1e-30)
            ):
                continue
            detail = f"the update of {name} is not zero on the second side only"
            if sizes[row]:
                error, limit = (percent(each[row] / sizes[row]) for each in (errors, allowed))
                detail = f"the update of {name} is off by {error} (limit {limit})"
            rates = [side.facts[0]["lr"] for side in (first, second)]
            if not math.isclose(*rates):
                detail += f"; the learning rate is {rates[1]:.6g}, for {rates[0]:.6g}"
            yield _in_optimizer(detail, name)

    def _gradients_apart(self, at: np.ndarray, first: np.ndarray, second: np.ndarray) -> np.ndarray:
        apart = abs(second - first) / np.maximum(np.maximum(abs(first), abs(second)), 1e-30)
        found, earlier = self._apart.find(at)
        apart[found] = np.maximum(apart[found], earlier)
        order = np.argsort(-apart)
        self._apart = Field(at[order], apart[order]).unique()
        return apart


def _in_optimizer(detail: str, parameter: str | None = None) -> Finding:
    return Finding("optimizer", "optimizer", detail, places.OPTIMIZER_PATCHES, parameter=parameter)
