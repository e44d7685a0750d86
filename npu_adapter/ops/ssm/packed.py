"""Several sequences in one row of tokens, each with a state of its own."""

from __future__ import annotations

import itertools
from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from npu_adapter.ops.ssm.chunks import CHUNK, FORGET, Recurrence, next_power_of_two, scan


def read_bounds(cu_seqlens: Tensor | Sequence[int], batch: int, tokens: int) -> list[int]:
    """Bring cumulative lengths to the host. Tokens after the last one are padding."""
    bounds = cu_seqlens.flatten().tolist() if isinstance(cu_seqlens, Tensor) else list(cu_seqlens)
    if batch != 1:
        raise ValueError(f"Packed sequences need a batch of 1, not {batch}: put them in one row.")
    if len(bounds) < 2 or bounds[0] != 0 or bounds != sorted(bounds) or bounds[-1] > tokens:
        raise ValueError(
            f"cu_seqlens must start at 0, never fall, and end within the {tokens} tokens, but it "
            f"is {bounds}."
        )
    return bounds


def sequence_numbers(bounds: Sequence[int], tokens: int, device: torch.device) -> Tensor:
    """Number each token by its sequence, [1, tokens]. The padding is one more sequence."""
    lengths = torch.tensor([*bounds, tokens]).diff()
    return torch.repeat_interleave(lengths).to(device, torch.int32).unsqueeze(0)


def forget_at_starts(log_decay: Tensor, seq_idx: Tensor) -> Tensor:
    """A sequence starts from nothing if its first token decays the state to zero."""
    if seq_idx.shape != log_decay.shape[:2]:
        raise ValueError(
            f"seq_idx has the shape {tuple(seq_idx.shape)}, but [batch, tokens] is "
            f"{tuple(log_decay.shape[:2])}."
        )
    before = torch.cat([seq_idx[:, :1], seq_idx[:, :-1]], 1)
    return log_decay.masked_fill((seq_idx != before).unsqueeze(-1), FORGET)


def with_zero_row(tensor: Tensor) -> Tensor:
    return functional.pad(tensor, (0, 0) * (tensor.dim() - 1) + (0, 1))


class Scanned(NamedTuple):
    output: Tensor
    final_states: Tensor
    marked_states: Tensor


def scan_each(
    recurrence: Recurrence,
    inputs: Sequence[Tensor],
    states: Tensor,
    bounds: Sequence[int],
    chunk: int = CHUNK,
    marks: Sequence[tuple[int, int]] = (),
) -> Scanned:
    """Run each sequence of inputs [1, tokens, heads, ...] from its own row of `states`.

    A mark (sequence, chunk) asks for the state after that chunk of that sequence. Sequences of
    similar length run as one batch, so padding at most doubles the work, and the launches do not
    grow with their number.
    """
    if len(states) != len(bounds) - 1:
        raise ValueError(f"There are {len(bounds) - 1} sequences, but {len(states)} states.")
    tokens, device = inputs[0].shape[1], states.device
    batches = defaultdict(list)
    for number, (start, end) in enumerate(itertools.pairwise(bounds)):
        batches[next_power_of_two(end - start)].append(number)
    tables, edges = [with_zero_row(tensor[0]) for tensor in inputs], torch.tensor(bounds)
    outputs, sources = [], []
    found: list[Tensor] = []
    rows: dict[int, range] = {}  # Where each sequence's states are among all that were found.
    for numbers in batches.values():
        chosen = torch.tensor(numbers)
        starts, ends = edges[chosen, None], edges[chosen + 1, None]
        places = starts + torch.arange(max(int((ends - starts).max()), 1))
        sources.append(places.where(places < ends, tokens).flatten())
        index = sources[-1].to(device)
        batch = [table.index_select(0, index).unflatten(0, places.shape) for table in tables]
        initial = states.index_select(0, chosen.to(device))
        output, after = scan(recurrence, batch, initial, chunk, every_chunk=bool(marks))
        taken, each = sum(map(len, found)), after.shape[2]
        for row, number in enumerate(numbers):
            rows[number] = range(taken + row * each, taken + (row + 1) * each)
        outputs.append(output.flatten(0, 1))
        found.append(after.transpose(1, 2).flatten(0, 1))
    source = torch.cat(sources)
    back = torch.full((tokens + 1,), len(source))
    back[source] = torch.arange(len(source))
    output = with_zero_row(torch.cat(outputs)).index_select(0, back[:tokens].to(device))
    wanted = [rows[number][-1] for number in range(len(states))] + [rows[n][c] for n, c in marks]
    picked = torch.cat(found).index_select(0, torch.tensor(wanted, device=device))
    return Scanned(output.unsqueeze(0), picked[: len(states)], picked[len(states) :])
