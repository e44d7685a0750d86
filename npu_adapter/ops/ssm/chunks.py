"""What both recurrences share: cutting tokens into chunks, and the decay between two tokens."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional
from torch.utils.checkpoint import checkpoint

CHUNK = 64
#: Tokens whose intermediate results are alive at once.
SPAN = 2048
#: A log decay whose exponential is exactly zero. Unlike -inf, it can be multiplied by zero.
FORGET = -1e4

#: Takes a state and inputs [batch, heads, chunks, tokens, ...]. Returns the outputs in that layout,
#: and the state after each chunk, [batch, heads, chunks, ...]. All-zero inputs keep the state.
Recurrence = Callable[..., tuple[Tensor, Tensor]]


def widened(tensor: Tensor) -> Tensor:
    return tensor.to(torch.promote_types(tensor.dtype, torch.float32))


def joined(pieces: list[Tensor], dim: int) -> Tensor:
    return pieces[0].contiguous() if len(pieces) == 1 else torch.cat(pieces, dim)


def next_power_of_two(number: int) -> int:
    return 1 << max(number - 1, 0).bit_length()


def recomputed(function: Callable[..., Any], *tensors: Tensor | None) -> Any:
    """Call `function` without autocast, and keep only its inputs for backward."""

    def run(first: Tensor, *others: Tensor | None) -> Any:
        with torch.autocast(first.device.type, enabled=False):
            return function(first, *others)

    call: Callable[..., Any] = run
    if torch.is_grad_enabled():
        call = functools.partial(checkpoint, run, use_reentrant=False, preserve_rng_state=False)
    return call(*tensors)


def to_heads(tensor: Tensor, heads: int) -> Tensor:
    """[batch, groups, ...] to [batch, heads, ...], where neighbouring heads share a group."""
    batch, groups, *rest = tensor.shape
    if heads % groups:
        raise ValueError(f"{heads} heads cannot be divided among {groups} groups.")
    return tensor.unsqueeze(2).expand(batch, groups, heads // groups, *rest).flatten(1, 2)


def decays(log_decay: Tensor) -> tuple[Tensor, Tensor]:
    """Return the decay from step j to step i as [..., i, j], and from the start to each step.

    Each exponent is summed from its own terms. A difference of running sums would lose a small
    decay that follows a large one, and would overflow above the diagonal.
    """
    steps = log_decay.shape[-1]
    lower = log_decay.new_ones(steps, steps).tril()
    so_far = log_decay.clamp(min=FORGET).unsqueeze(-2) * lower
    return (so_far @ lower.tril(-1)).exp() * lower, so_far.sum(-1).exp()


def scan(
    recurrence: Recurrence,
    inputs: Sequence[Tensor],
    state: Tensor,
    chunk: int = CHUNK,
    every_chunk: bool = False,
) -> tuple[Tensor, Tensor]:
    """Run over inputs [batch, tokens, heads, ...] from `state`, in the state's precision.

    Returns the outputs in the first input's dtype, and states [batch, heads, chunks, ...]: after
    every chunk, or after the last alone.
    """
    chunk = min(chunk, next_power_of_two(inputs[0].shape[1]))

    def run_span(state: Tensor, *pieces: Tensor) -> tuple[Tensor, Tensor]:
        output, states = recurrence(state, *(_in_chunks(t, chunk).to(state.dtype) for t in pieces))
        output = output.to(pieces[0].dtype).flatten(2, 3)[:, :, : pieces[0].shape[1]]
        return output.transpose(1, 2), states if every_chunk else states[:, :, -1:].clone()

    outputs: list[Tensor] = []
    kept: list[Tensor] = []
    span = max(SPAN // chunk, 1) * chunk
    for pieces in zip(*(tensor.split(span, 1) for tensor in inputs), strict=True):
        output, states = recomputed(run_span, state, *pieces)
        state = states[:, :, -1]
        outputs.append(output)
        kept = [*kept, states] if every_chunk else [states]
    return joined(outputs, 1), joined(kept, 2)


def _in_chunks(tensor: Tensor, chunk: int) -> Tensor:
    if missing := -tensor.shape[1] % chunk:
        tensor = functional.pad(tensor, (0, 0) * (tensor.dim() - 2) + (0, missing))
    return tensor.transpose(1, 2).contiguous().unflatten(2, (-1, chunk))
