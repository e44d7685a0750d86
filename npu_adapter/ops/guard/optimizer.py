"""References for AdamW and the foreach kernels, whose arguments are lists of tensors."""

from __future__ import annotations

from collections.abc import Hashable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from npu_adapter.ops import guard
from npu_adapter.ops.guard.limits import Comparison, subnormal_step, tolerance
from npu_adapter.ops.guard.samples import PART, elements, notable

Tensors = Sequence[Tensor]
Settings = dict[str, float]

_EPS = torch.finfo(torch.float32).eps


def kind_of_list(tensors: Tensors) -> Hashable:
    largest = max(map(Tensor.numel, tensors))
    first = tensors[0]
    return first.dtype, first.device.type, guard.rounded(len(tensors)), guard.rounded(largest)


def _chosen(tensors: Tensors) -> list[int]:
    """With the one whose length is the least aligned, and so the likeliest to lose its tail."""
    sizes = [tensor.numel() for tensor in tensors]
    return sorted({*notable(sizes), sizes.index(min(sizes, key=lambda size: size & -size))})


def _samples(tensors: Tensors) -> Tensor:
    """A copy, in fp32."""
    return torch.cat([elements(tensors[index]) for index in _chosen(tensors)]).float()


def norms(results: Tensors, tensors: Tensors) -> Iterator[Comparison]:
    for index in _chosen(tensors):
        wanted, count = torch.linalg.vector_norm(tensors[index]), tensors[index].numel()
        # A sum of n squares has up to n roundings, and each square may underflow.
        slack = wanted * min(count * _EPS, 2**-6) + count**0.5 * subnormal_step(torch.float32)
        yield Comparison("the norms", results[index], wanted, slack)


def before_scaling(tensors: Tensors, scale: float) -> guard.Before:
    return guard.Before(_samples(tensors), guard.restorer(tensors))


def scaled(before: Tensor, tensors: Tensors, scale: float) -> Iterator[Comparison]:
    yield Comparison("the result", _samples(tensors), before * scale, dtype=tensors[0].dtype)


def copied(_: None, targets: Tensors, sources: Tensors, scale: float) -> Iterator[Comparison]:
    source, target = sources[0].dtype, targets[0].dtype
    # Rounded as plain torch rounds it, so that an overflow or underflow is the same.
    wanted = (_samples(sources) * scale).to(source).to(targets[0]).float()
    slack = wanted.abs() * tolerance(source) + subnormal_step(source)
    yield Comparison("the copies", _samples(targets), wanted, slack, target)


def before_adamw(lists: Sequence[Tensors], count: Tensor, settings: Settings) -> guard.Before:
    weights, _, means, squares = lists
    return guard.Before([*map(_samples, lists)], guard.restorer([*weights, *means, *squares]))


def adamw(
    before: Tensors, lists: Sequence[Tensors], count: Tensor, settings: Settings
) -> Iterator[Comparison]:
    weight, gradient, mean, squares = before
    lr, beta1, beta2, step = settings["lr"], settings["beta1"], settings["beta2"], int(count)
    dtype = lists[0][0].dtype
    # A beta near 1 leaves 1 - beta few digits.
    share = tolerance(dtype) + 4 * _EPS / (1 - max(beta1, beta2))
    terms = (mean * beta1).abs() + (gradient * (1 - beta1)).abs()
    mean = mean * beta1 + gradient * (1 - beta1)
    squares = squares * beta2 + gradient.square() * (1 - beta2)
    yield Comparison("the first moment", _samples(lists[2]), mean, terms * (share / 2), dtype)
    slack = squares * (share - tolerance(dtype))
    yield Comparison("the second moment", _samples(lists[3]), squares, slack, dtype, True)

    def rate(squares: Tensor) -> Tensor:
        return lr / (1 - beta1**step) / ((squares / (1 - beta2**step)).sqrt() + settings["eps"])

    exact, stored = rate(squares), rate(squares.to(dtype).float())  # A kernel may use either.
    wanted = -lr * settings["weight_decay"] * weight - mean * exact
    slack = terms * (exact * (share / 2) + (stored - exact).abs()) + stored * subnormal_step(dtype)
    slack += weight.abs() * (2 * torch.finfo(dtype).eps)
    yield Comparison("the update", _samples(lists[0]) - weight, wanted, slack, dtype, True)


def adamw_rehearsal(lists: Sequence[Tensors], count: Tensor, settings: Settings) -> tuple[Any, ...]:
    """A job's first step has no moments and may have no learning rate, which would hide much."""
    like = max(lists[0], key=Tensor.numel)
    angles = torch.arange(min(like.numel(), PART), dtype=torch.float32, device=like.device)
    weight, gradient, mean = ((angles + shift).sin() for shift in (1, 2, 3))
    state = weight / 8, gradient, mean, gradient.square() + 0.25
    rates = {"lr": 0.125, "weight_decay": 0.5 if settings["weight_decay"] else 0.0}
    return (
        [[tensor.to(like.dtype)] for tensor in state],
        torch.full_like(count, 3),
        settings | rates,
    )
