"""What a difference is, and how large one must be."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from npu_adapter.comparing import sketches

STAGES = "config", "data", "weights", "forward", "backward", "gradients", "optimizer"


class Limits(NamedTuple):
    """Rounding turns a tensor more than it resizes it, so size has the tighter limit."""

    angle: float
    size: float

    def widened(self, times: float = 1, by: float = 0) -> Limits:
        return Limits(self.angle * times + by, self.size + by / 4)


#: For a module whose layer was given the recorded input. From the coarsest format to the finest.
LIMITS = {
    "fp8": Limits(0.25, 0.03),
    "bfloat16": Limits(0.03, 0.015),
    "float16": Limits(0.005, 0.003),
    "tf32": Limits(0.005, 0.003),
    "float32": Limits(2e-4, 2e-4),
}
#: How much wider the angle may be where errors accumulate from layer to layer.
ACCUMULATED = 5


@dataclass(frozen=True)
class Finding:
    stage: str
    module: str
    detail: str
    patches: Sequence[str] = ()
    advice: str | None = None
    parameter: str | None = None

    @property
    def direction(self) -> str:
        return "forward" if STAGES.index(self.stage) <= STAGES.index("forward") else "backward"


@dataclass
class Tally:
    """How many things each stage compared, and the largest share of its limit that one used."""

    counts: dict[str, int] = field(default_factory=dict)
    closest: dict[str, tuple[float, str]] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)

    def exceeds(self, stage: str, name: str, share: float) -> bool:
        self.counts[stage] = self.counts.get(stage, 0) + 1
        if self.closest.get(stage, (0,))[0] < share <= 1:
            self.closest[stage] = float(share), name
        return not share <= 1

    def note(self, text: str) -> None:
        if text not in self.notes:
            self.notes.append(text)


def judge(first: np.ndarray, second: np.ndarray, limits: Limits) -> tuple[float, str]:
    """The share of the limits by which two sketches differ, and words for it."""
    for side, sketch in ("second", second), ("first", first):
        if not np.isfinite(sketch).all():
            return math.inf, f"has inf or NaN on the {side} side"
    norms = sketches.norm(first), sketches.norm(second)
    if not all(norms):
        side = "second" if norms[0] else "first"
        return math.inf if any(norms) else 0, f"is zero on the {side} side only"
    angle, size = sketches.angle(first, second), norms[1] / norms[0] - 1
    # Noise that turns a short tensor also resizes it a little.
    size_limit = limits.size + min(angle, limits.angle) / 2
    if abs(size) / size_limit > angle / limits.angle:
        how = "larger" if size > 0 else "smaller"
        return abs(
            size
        ) / size_limit, f"is {percent(abs(size))} {how} (limit {percent(size_limit)})"
    return angle / limits.angle, f"is off by {percent(angle)} (limit {percent(limits.angle)})"


def percent(share: Any) -> str:
    return f"{100 * share:.3g}%" if share < 9.99 else f"{100 * share:.0f}%"
