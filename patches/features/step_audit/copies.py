"""Two rules between ranks: copies agree, and the gradient norm counts each shard once."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from npu_adapter.patches.features.step_audit.holdings import Part, Shard, flat
from npu_adapter.patches.features.step_audit.ranks import Ranks, number_of

# A fingerprint is a norm, and a sum over every `_SUMS`th element from each start.
_SUMS = 4
_WIDTH = 1 + _SUMS
_SLICE = 2**22  # Elements that are widened to fp32 at once.
# Tensor-parallel copies compute their gradients apart, in sums of no fixed order, and drift by it.
# These are the shares of a fingerprint by which they may differ, in 16 bits and in 32.
_WEIGHT_ROUNDING = {True: 2**-6, False: 2**-12}
_GRADIENT_ROUNDING = {True: 2**-4, False: 2**-8}
# A tensor of mere rounding errors is measured against this share of the rank's usual element.
_FLOOR = 1 / 8

_WEIGHTS = (
    "its copies have different weights. Give all ranks the same seed, or load it on all of them"
)
_GRADIENTS = (
    "its copies have different gradients. Call finalize_model_grads before the step, and check "
    "the parameter's sequence_parallel and allreduce attributes"
)
_NORM = (
    "the gradient norm counts it {:.3g} times, not once. Check the parameter's "
    "tensor_model_parallel, shared and allreduce attributes"
)


class Holding(NamedTuple):
    """A shard before the step, with the fingerprints of its weights and of its `part`."""

    shard: Shard
    weights: np.ndarray
    part: Part | None
    gradient: np.ndarray

    @property
    def part_number(self) -> int:
        return number_of(self.shard.number, self.part and self.part.span)


def measure(shards: Sequence[Shard], parts: Sequence[Part], in_16_bits: bool) -> list[Holding]:
    by_parameter = {id(part.parameter): part for part in parts}
    own = [by_parameter.get(id(shard.parameter)) for shard in shards]
    weights = _fingerprints([flat(s.parameter) for s in shards], _WEIGHT_ROUNDING[in_16_bits])
    gradients = _fingerprints([p and p.gradient() for p in own], _GRADIENT_ROUNDING[in_16_bits])
    return [Holding(*fields) for fields in zip(shards, weights, own, gradients, strict=True)]


def _fingerprints(tensors: Sequence[Tensor | None], rounding: float) -> np.ndarray:
    """For each, a row of its fingerprint and then the difference that is still rounding."""
    results, owners = [], []
    for index, tensor in enumerate(tensors):
        if tensor is not None and len(tensor):
            for piece in tensor.split(_SLICE):
                results += _sums(piece.float())
                owners.append(index)
    rows = np.zeros((len(tensors), _WIDTH + 1))
    if not results:
        return rows
    ends = np.cumsum([len(result) for result in results])
    values = np.split(torch.cat(results).cpu().numpy().astype(np.float64), ends[:-1])
    with np.errstate(invalid="ignore"):
        for index, norm, sums in zip(owners, values[::2], values[1::2], strict=True):
            rows[index, 0] = math.hypot(rows[index, 0], norm[0])
            rows[index, 1 : 1 + len(sums)] += sums
    sizes = np.array([0 if tensor is None else len(tensor) for tensor in tensors])
    finite = np.isfinite(rows).all(1)
    rows[~finite] = 0
    usual = math.sqrt(np.square(rows[:, 0]).sum() / sizes.sum())
    rows[:, -1] = rounding * (np.abs(rows).max(1) + _FLOOR * usual * np.sqrt(sizes))
    rows[~finite, -1] = np.inf  # An overflow is for the loss scaler, or for Megatron's own check.
    return rows


def _sums(values: Tensor) -> list[Tensor]:
    columns = values.view(-1, math.gcd(len(values), _SUMS))
    return [torch.linalg.vector_norm(values).view(1), columns.sum(0)]


class _Spread(NamedTuple):
    """Of one fingerprint, over the ranks that have it."""

    is_nonzero: bool
    differs: bool

    @staticmethod
    def columns(row: np.ndarray) -> list[float]:
        """Their maxima over the ranks hold both extremes, and the widest limit."""
        return [*row[:_WIDTH], *-row[:_WIDTH], row[-1]]

    @classmethod
    def of(cls, maxima: np.ndarray) -> _Spread:
        highest, lowest, limit = maxima[:_WIDTH], -maxima[_WIDTH : 2 * _WIDTH], maxima[2 * _WIDTH]
        return cls(highest[0] > 0, (highest - lowest).max() > limit)


def breaches(
    holdings: Sequence[Holding], reach: Mapping[int, int] | None, ranks: Ranks, at_most: int
) -> Iterator[tuple[Shard, str]]:
    """Those in which this rank has a share. All ranks must run it to its end.

    Args:
        reach: By the id of a gradient, into how many ranks' norms it went. None without a norm.
        at_most: The number of all ranks' holdings.
    """
    numbers = [n for held in holdings for n in (held.shard.number, held.part_number)]
    rows = ranks.rows(numbers, 2 * at_most)
    maxima = np.full((len(rows), 2 * _WIDTH + 4), np.finfo(np.float32).min, np.float32)
    sums = np.zeros((len(rows), 3), np.int64)
    for held in holdings:
        shard, part = held.shard, held.part
        row, part_row = rows[shard.number], rows[held.part_number]
        marks = shard.is_disputed, shard.expert_rank, -shard.expert_rank
        maxima[row] = np.maximum(maxima[row], [*_Spread.columns(held.weights), *marks])
        columns = [*_Spread.columns(held.gradient), 0, 0, 0]
        maxima[part_row] = np.maximum(maxima[part_row], columns)
        counted = _counted(part, reach) if part and reach else 0
        sums[row] += shard.is_main, held.gradient[0] > 0, counted
    maxima, sums = ranks.max(maxima), ranks.sum(sums)

    for held in holdings:
        shard, row = held.shard, rows[held.shard.number]
        mains, gradients, counted = sums[row]
        # A dict without exactly one main copy is wrong, and could not be saved either.
        if mains != 1 or not gradients:
            continue
        weights, gradient = _Spread.of(maxima[row]), _Spread.of(maxima[rows[held.part_number]])
        is_disputed, last_expert_rank, minus_first = maxima[row, -3:]
        if is_disputed or last_expert_rank != -minus_first:
            # The marks say that these are no copies. Only equal values show that they are.
            if weights.differs or gradient.differs or not weights.is_nonzero or not held.part:
                continue
        elif weights.differs:
            yield shard, _WEIGHTS
        elif gradient.differs:
            yield shard, _GRADIENTS
        once = len(flat(shard.parameter)) * ranks.size
        # From 0.19, a parameter may have a norm of its own, which is taken only to clip.
        is_apart = not counted and getattr(shard.parameter, "grad_norm_group", None)
        if reach is not None and counted != once and not is_apart:
            yield shard, _NORM.format(counted / once)


def _counted(part: Part, reach: Mapping[int, int]) -> int:
    """How many elements it added to the norms of all ranks."""
    stepped: Any = part.stepped
    gradients = [getattr(stepped, "decoupled_grad", None)]
    if stepped.is_leaf or gradients[0] is None:  # Otherwise torch warns of reading ``grad``.
        gradients.append(stepped.grad)
    return len(flat(stepped)) * max(reach.get(id(gradient), 0) for gradient in gradients)
