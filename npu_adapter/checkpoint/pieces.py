"""Which rectangular pieces of a whole tensor this rank holds."""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

from torch import Tensor
from torch.distributed.tensor import DTensor, Replicate

from npu_adapter import torch_compat
from npu_adapter.errors import UnsupportedError


class Piece(NamedTuple):
    """A view of local memory that is not empty, and where it starts in the whole."""

    data: Tensor
    offset: tuple[int, ...]

    @property
    def place(self) -> tuple[slice, ...]:
        return tuple(slice(o, o + n) for o, n in zip(self.offset, self.data.shape, strict=True))


def pieces_of(tensor: Tensor) -> list[Piece]:
    """A DTensor must have no partial placement: see `summed`."""
    if isinstance(tensor, DTensor):
        pieces = _pieces_of_dtensor(tensor)
    elif torch_compat.is_sharded_tensor(tensor):
        shards = tensor.local_shards()
        pieces = [Piece(s.tensor.detach(), tuple(s.metadata.shard_offsets)) for s in shards]
    else:
        pieces = [Piece(tensor.detach(), (0,) * tensor.dim())]
    return [piece for piece in pieces if piece.data.numel()]


def summed(tensor: Tensor) -> Tensor:
    """Carry out a DTensor's pending reductions. Its shards stay shards."""
    if not isinstance(tensor, DTensor) or not any(p.is_partial() for p in tensor.placements):
        return tensor
    local = torch_compat.local_shard(tensor).detach().to(tensor.device_mesh.device_type)
    on_device = with_local(tensor, local, tensor.placements)
    return on_device.redistribute(placements=without_partial(tensor))


def without_partial(tensor: DTensor) -> list[Any]:
    return [Replicate() if p.is_partial() else p for p in tensor.placements]


def with_local(like: DTensor, local: Tensor, placements: Sequence[Any]) -> DTensor:
    return torch_compat.dtensor_around(
        local, like.device_mesh, placements, like.shape, like.stride()
    )


def _pieces_of_dtensor(tensor: DTensor) -> list[Piece]:
    coordinate = tensor.device_mesh.get_coordinate()
    if coordinate is None:
        return []
    local = torch_compat.local_shard(tensor).detach()
    splits = list(zip(tensor.placements, tensor.device_mesh.shape, coordinate, strict=True))
    held = [
        _held_indices(range(size), [s for s in splits if getattr(s[0], "dim", None) == axis])
        for axis, size in enumerate(tensor.shape)
    ]
    expected = tuple(len(indices) for indices in held)
    if not local.numel() and not math.prod(expected):
        return []
    if tuple(local.shape) != expected:
        raise UnsupportedError(
            f"a DTensor of shape {list(tensor.shape)} and placements {tensor.placements} holds "
            f"{list(local.shape)} on this rank, where it should hold {list(expected)}. Give "
            "DTensor.from_local the true shape and stride, and shards as torch.chunk cuts them."
        )
    return [
        Piece(local[tuple(rows for rows, _ in runs)], tuple(start for _, start in runs))
        for runs in itertools.product(*map(_runs, held))
    ]


def _held_indices(indices: Sequence[int], splits: list[tuple[Any, int, int]]) -> Sequence[int]:
    """Apply one axis's splits, each a placement, a number of ranks and this rank's place."""
    if not splits:
        return indices
    (placement, ranks, rank), *later = splits
    groups = int(getattr(placement, "split_factor", 1))
    if groups == 1:
        return _held_indices(_chunk(indices, ranks, rank), later)
    if groups == math.prod(size for _, size, _ in later):
        # FSDP2 over tensor parallelism: a strided shard of what the later splits leave.
        return _chunk(_held_indices(indices, later), ranks, rank)
    strides = (_chunk(_chunk(indices, groups, group), ranks, rank) for group in range(groups))
    return _held_indices(list(itertools.chain(*strides)), later)


def _chunk(indices: Sequence[int], count: int, index: int) -> Sequence[int]:
    size = -(-len(indices) // count)
    return indices[index * size : (index + 1) * size]


def _runs(indices: Sequence[int]) -> list[tuple[slice, int]]:
    """Each stretch of consecutive indices: its local rows, and its first index."""
    breaks = []
    if not isinstance(indices, range):
        breaks = [i for i in range(1, len(indices)) if indices[i] != indices[i - 1] + 1]
    bounds = itertools.pairwise([0, *breaks, len(indices)])
    return [(slice(start, end), indices[start]) for start, end in bounds]
