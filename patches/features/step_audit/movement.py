"""The rule within a rank: a step moves no weight further than its optimizer can."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from npu_adapter.patches.features.step_audit.holdings import Part, flat

_SAMPLES = 256
# Of a weight, in 16 bits and in 32. It and its master may each have been rounded.
_ROUNDING = {2: 2**-6, 4: 2**-20}
_SMALLEST_STEP = 2**-23  # Two of fp16's, near zero.
# In learning rates. Adam's very first update is at most one.
_FIRST_UPDATE, _ANY_UPDATE = 1.5, 16.0

_EMBEDDING = "is_word_embedding_parameter"
_STALE = (
    "the step moved a weight by {:.3g}, where the optimizer can move it by {:.3g}. Its master "
    "weights are stale: call optimizer.reload_model_params() after changing the model's weights"
)


class Movement:
    """Samples of the weights, taken before the step.

    Adam's update has a bound. That of SGD or Muon has none, but whatever lies between a weight and
    its master before the step is moved on top of it.
    """

    def __init__(self, parts: Sequence[Part], config: Any) -> None:
        if getattr(config, "embedding_min_norm", None):  # It rescales rows within the step.
            parts = [part for part in parts if not hasattr(part.parameter, _EMBEDDING)]
        self._parts = parts
        self._updates = [_largest_update(part, config) for part in parts]
        self._before = _samples([part.weights() for part in parts])
        unbounded = [p for p, update in zip(parts, self._updates, strict=True) if update is None]
        self._masters = _samples([flat(part.stepped) for part in unbounded])

    def breaches(self, gradients_are_finite: bool) -> Iterator[tuple[Tensor, str]]:
        stepped, masters = _samples([part.weights() for part in self._parts]), iter(self._masters)
        rows = zip(self._parts, self._updates, self._before, stepped, strict=True)
        for part, update, before, after in rows:
            if update is None:
                after = next(masters)
            if not np.isfinite(before).all():
                continue
            size = np.abs(before) + np.abs(before).mean()
            limit = _ROUNDING[min(part.parameter.itemsize, 4)] * size + _SMALLEST_STEP
            if update is not None:
                decay = part.group.get("weight_decay") or 0.0
                limit += float(part.group["lr"]) * (update + decay * size)
            moved = np.abs(after - before)
            moved[~np.isfinite(moved)] = np.inf if gradients_are_finite else 0
            worst = (moved - limit).argmax()
            if moved[worst] > limit[worst]:
                yield part.parameter, _STALE.format(moved[worst], limit[worst])


def _largest_update(part: Part, config: Any) -> float | None:
    """In learning rates, for any gradients so far. None if there is no bound."""
    if config.optimizer != "adam" or "betas" not in part.group:
        return None
    if not part.optimizer.state:
        return _FIRST_UPDATE
    first, second = part.group["betas"]
    if first**2 >= second:
        return None
    # By Cauchy-Schwarz. Loaded moments may stem from other betas, or have lost their step count.
    bound = (1 - first) / math.sqrt((1 - second) * (1 - first**2 / second))
    return max(2 * bound, _ANY_UPDATE)


def _samples(tensors: Sequence[Tensor]) -> list[np.ndarray]:
    # An odd stride, so that they do not all fall into one column.
    picked = [tensor[:: len(tensor) // _SAMPLES | 1].float() for tensor in tensors]
    if not picked:
        return []
    ends = np.cumsum([len(values) for values in picked])
    return np.split(torch.cat(picked).cpu().numpy().astype(np.float64), ends[:-1])
