"""The order in which ranks hold a sequence."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise

import torch
from torch import Tensor

from npu_adapter.errors import UnsupportedError
from npu_adapter.ops.device_cache import device_cache


@dataclass(frozen=True, eq=False)
class Order:
    """A permutation between the ranks' shards, laid end to end, and the true sequence."""

    positions: Tensor
    """For each token of the shards, its place in the sequence."""
    sources: Tensor
    """For each place in the sequence, its token of the shards."""


def zigzag_positions(ends: Sequence[int], ranks: int) -> Tensor:
    """Return ``[ranks, tokens]``: rank r holds chunks r and 2*ranks-1-r of every document."""
    require_even_chunks(ends, ranks)
    shards = []
    for start, end in pairwise([0, *ends]):
        chunks = torch.arange(start, end, device="cpu").view(2, ranks, (end - start) // ranks // 2)
        shards += [chunks[0], chunks[1].flip(0)]
    return torch.cat(shards, dim=1)


# Every layer asks for the same order, and so does the backward pass of a micro-batch in flight.
@device_cache(maxsize=32)
def zigzag(ends: tuple[int, ...], ranks: int, device: torch.device) -> Order:
    """Megatron's order, for documents that end at `ends`. One sequence is ``(length,)``."""
    # A tensor first made during inference could not be used in training later.
    with torch.inference_mode(False):
        positions = zigzag_positions(ends, ranks).flatten()
        return Order(positions.to(device), positions.argsort().to(device))


def require_even_chunks(ends: Sequence[int], ranks: int) -> None:
    for index, (start, end) in enumerate(pairwise([0, *ends])):
        if end < start or (end - start) % (2 * ranks):
            name = f"packed sequence {index}" if len(ends) > 1 else "the sequence"
            raise UnsupportedError(
                f"{name} has {end - start} tokens, which context parallelism over {ranks} ranks "
                f"cannot cut into {2 * ranks} equal chunks. Pad it to a multiple of {2 * ranks}."
            )
