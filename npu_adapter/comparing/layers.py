"""Compares each watched module's output and gradient, token by token."""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np

from npu_adapter.comparing import places, sketches
from npu_adapter.comparing.data import Pairs
from npu_adapter.comparing.documents import describe
from npu_adapter.comparing.files import Field, Step
from npu_adapter.comparing.findings import ACCUMULATED, Finding, Limits, Tally, judge, percent
from npu_adapter.comparing.places import Place

#: One token may be off by so many times the limit for all.
_ONE_TOKEN = 10
#: The gradients of queries and keys are what is left of terms that cancel.
_CANCELLING, _SCORED = 3, ("query", "key", places.QUERIES_AND_KEYS.label)
#: The share of a router's choices that may flip, as a multiple of the limit for an angle.
_FLIPS = 8
_SIGMAS = 6


class Layers:
    """Of one step. `drift` is how far the weights have already moved apart."""

    def __init__(
        self, first: Step, second: Step, pairs: Pairs, limits: Limits, drift: float, tally: Tally
    ) -> None:
        self._sides, self._pairs, self._tally = (first, second), pairs, tally
        self._limits, self._drift = limits, drift
        self._widths = [
            {k: v for f in s.facts for k, v in f["widths"].items()} for s in self._sides
        ]
        blocks = [
            {block for facts in side.facts for block in facts["blocks"]} for side in self._sides
        ]
        self._order = [
            (block, place)
            for block in sorted(blocks[0] & blocks[1], key=places.position_of)
            for place in places.places_in(block)
        ]
        #: The largest share of one router's choices that flipped, and was not replayed.
        self.flips = 0.0
        self._reroutes = pairs.is_against and all(facts["reroutes"] for facts in second.facts)

    @property
    def limits(self) -> Limits:
        """For tokens that were not replayed."""
        return self._limits.widened(ACCUMULATED, self._drift + 3 * self.flips**0.5)

    def forward(self) -> Iterator[Finding]:
        for number, (block, place) in enumerate(self._order):
            module, patches = places.join(block, place.module), place.patches
            counts = np.ones(len(self._pairs.first), bool)
            if place is places.ROUTER:
                counts, flips = self._routes(block)
                if flips:
                    yield Finding("forward", module, flips)
            if place is places.INPUT and not number:
                module, patches = "embedding", places.EMBEDDING_PATCHES
            elif place is places.INPUT:
                patches = places.TRANSFER_PATCHES
            if detail := self._differs(block, place, "forward", counts):
                what = "output" if module == "embedding" else place.label
                yield Finding("forward", module, f"its {what} {detail}", self._of(place, patches))

    def backward(self) -> Iterator[Finding]:
        """In its own order. The gradient of one place is the work of the place after it."""
        reader, blamed = ("loss", places.LOSS[0]), ("loss", places.LOSS[0])
        for block, place in reversed(self._order):
            name = f"{place.field(block)} backward"
            if not self._is_comparable(name):
                continue
            if (block, place.site) != (reader[0], reader[1].site):
                blamed = reader
            reader = block, place
            if not (detail := self._differs(block, place, "backward")):
                continue
            if block == "loss":
                advice = (
                    "The jobs average their tokens' losses differently. With unequal samples, use "
                    "--calculate-per-token-loss, or the same micro-batches on both sides."
                )
                yield Finding("backward", block, f"the tokens' weight {detail}", advice=advice)
                continue
            module, patches = places.join(blamed[0], blamed[1].module), blamed[1].patches
            what = place.label if place.reader and place.split else "input"
            if blamed[1] is places.INPUT:  # Only a pipeline or a hook lies between two layers.
                module, patches, what = block, places.TRANSFER_PATCHES, "output"
            detail = f"the gradient of its {what} {detail}"
            yield Finding("backward", module, detail, self._of(blamed[1], patches))

    def _of(self, place: Place, patches: tuple[str, ...]) -> tuple[str, ...]:
        """An MLP without experts only passes on what its last linear made."""
        is_dense = not any(f"{block} routes" in self._sides[1] for block, _ in self._order)
        return () if is_dense and "token_permute" in patches else patches

    def _is_comparable(self, name: str) -> bool:
        """Where ranks outnumber the groups of queries, each has whole keys and values."""
        widths = {side.get(name) for side in self._widths}
        return all(name in side for side in self._sides) and len(widths) == 1

    def _copies(self, side: Step, name: str, place: Place) -> list[Field]:
        """Every rank's copy of a token is compared. Shards of it are added up first."""
        whole = side.field(name)
        if place.split:
            return [whole.summed()]
        order = np.argsort(whole.at, kind="stable")
        at, values = whole.at[order], whole.values[order].astype(float)
        copy = np.arange(len(at)) - np.searchsorted(at, at)
        return [Field(at[copy == n], values[copy == n]) for n in range(copy.max() + 1)]

    def _differs(
        self, block: str, place: Place, direction: str, counts: np.ndarray | None = None
    ) -> str | None:
        name, pairs = f"{place.field(block)} {direction}", self._pairs
        if not self._is_comparable(name):
            return None
        wanted = self._copies(self._sides[0], name, place)[0]
        chosen = np.isin(pairs.first, wanted.at) & (True if counts is None else counts)
        if direction == "forward":
            chosen &= self._matters(block, place)
        times = _CANCELLING if direction == "backward" and place.label in _SCORED else 1
        groups = (pairs.is_replayed, self._limits), (~pairs.is_replayed, self.limits)
        for got in self._copies(self._sides[1], name, place):
            for group, limits in groups:
                if not (own := chosen & group & np.isin(pairs.second, got.at)).any():
                    continue
                first, second = wanted.find(pairs.first[own])[1], got.find(pairs.second[own])[1]
                limits = limits.widened(times)
                share, detail = judge(first, second, limits)
                if share <= 1 and sketches.norm(first) and not self.flips:
                    sizes = np.sqrt(np.maximum(first[:, -1], first[:, -1].mean()))
                    errors = np.linalg.norm((second - first)[:, :-1], axis=1) / sizes
                    if (worst := errors.max() / _ONE_TOKEN / limits.angle) > share:
                        where = describe(pairs.second[own][errors.argmax()])
                        share, detail = worst, f"is off by {percent(errors.max())} at {where}"
                if share <= 1 and (term := self._term(block, place, direction, own)):
                    rests = first[:, :-1] - term[0], second[:, :-1] - term[1]
                    share, detail = max((share, detail), _resized(*rests, limits))
                if self._tally.exceeds(direction, name, share):
                    return detail
        return None

    def _term(self, block: str, place: Place, direction: str, own: np.ndarray) -> list[np.ndarray]:
        """On each side, the projections of what is to be taken off this place."""
        term = places.TERMS.get((place, direction))
        if not term or not self._is_comparable(name := f"{term.field(block)} {direction}"):
            return []
        sides = zip(self._sides, self._pairs[:2], strict=True)
        found = [side.field(name).unique().find(at[own]) for side, at in sides]
        return [values[:, :-1] for _, values in found] if all(f.all() for f, _ in found) else []

    def _matters(self, block: str, place: Place) -> np.ndarray:
        """Multi-token prediction runs past a sample's end, into padding that has no gradient."""
        at = self._pairs.first
        if not block.startswith("mtp") and block != "loss":
            return np.ones(len(at), bool)
        name = f"{places.places_in(block)[-1].field(block)} backward"
        gradients = self._sides[0].field(name)
        return ~np.isin(at, gradients.at[gradients.values[:, -1] == 0])

    def _routes(self, block: str) -> tuple[np.ndarray, str | None]:
        """The tokens that chose the same experts. Near-ties flip on any hardware."""
        pairs = self._pairs
        wanted, got = (side.field(f"{block} routes").unique() for side in self._sides)
        same = np.isin(pairs.first, wanted.at) & np.isin(pairs.second, got.at)
        same &= self._matters(block, places.ROUTER)
        if not same.any():
            return same, None
        first, second = wanted.find(pairs.first[same])[1], got.find(pairs.second[same])[1]
        lost, choices = np.unpackbits(first & ~second).sum(), max(np.unpackbits(first).sum(), 1)
        same[same] = (first == second).all(1)
        if lost and not self._reroutes:
            self.flips = max(self.flips, lost / choices)
            self._tally.note(
                "Some tokens chose other experts and were not rerouted, so the limits are wider."
            )
        limits = self._limits if pairs.is_replayed.all() else self.limits
        allowed = min(_FLIPS * limits.angle, 0.5) * choices + 2
        if self._tally.exceeds("forward", f"{block} routes", lost / allowed):
            return same, f"{lost} of its {choices} choices of an expert differ"
        return same, None


def _resized(first: np.ndarray, second: np.ndarray, limits: Limits) -> tuple[float, str]:
    """A small difference of two sums is noisy, but over many tokens its size still shows."""
    if not (squares := (first**2).sum()):
        return 0, ""
    size = (first * second).sum() / squares - 1
    noise = np.linalg.norm(second - (1 + size) * first) / squares**0.5
    limit = limits.size + _SIGMAS * noise / first.size**0.5 + noise**2
    how = "larger" if size > 0 else "smaller"
    return abs(size) / limit, f"is {percent(abs(size))} {how} (limit {percent(limit)})"
