"""Gives each rank of a group dropout masks of its own.

Megatron seeds all ranks of a context-parallel group alike and saves one state for them all. So
their masks would be equal, and their generators must stay in step for a resume to be exact.
"""

from __future__ import annotations

import contextlib
import hashlib
import struct
from collections.abc import Iterator

import torch

from npu_adapter.forwarding import rng

_SEED_AND_OFFSET = struct.Struct("<QQ")
# The least by which a generator's offset can move.
_OFFSET_STEP = 4


@contextlib.contextmanager
def own_dropout_stream(rank: int) -> Iterator[None]:
    """Draw from a seed made of the generator's state and `rank`, then advance by a fixed step."""
    seed, offset = _SEED_AND_OFFSET.unpack(bytes(rng.get_state().tolist()))
    digest = hashlib.sha256(f"{seed} {offset} {rank}".encode()).digest()
    _set_state(int.from_bytes(digest[:7], "little"), 0)
    try:
        yield
    finally:
        _set_state(seed, offset + _OFFSET_STEP)


def _set_state(seed: int, offset: int) -> None:
    state = list(_SEED_AND_OFFSET.pack(seed, offset))
    rng.set_state(torch.tensor(state, dtype=torch.uint8, device="cpu"))
