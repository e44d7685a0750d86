"""A card adds its cores' partial sums in the order in which they finish, unless told not to."""

from __future__ import annotations

import os
import random

import torch
from torch import Tensor

chance = random.Random()
os.register_at_fork(after_in_child=chance.seed)


def in_finishing_order(*tensors: Tensor) -> tuple[Tensor, ...]:
    """Shuffle the rows that are about to be summed. No generator of the job's is touched."""
    if tensors[0].is_meta or torch.are_deterministic_algorithms_enabled():
        return tensors
    generator = torch.Generator("cpu").manual_seed(chance.getrandbits(63))
    order = torch.randperm(len(tensors[0]), generator=generator, device="cpu")
    return tuple(tensor[order] for tensor in tensors)
