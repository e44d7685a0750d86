"""Whole tensors on the host, from any layout and device."""

from __future__ import annotations

import math
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.tensor import DTensor

from npu_adapter import torch_compat
from npu_adapter.checkpoint.pieces import pieces_of, summed
from npu_adapter.errors import UnsupportedError


def to_cpu(value: Any) -> Any:
    """Return a copy of the whole tensor on the CPU, on every rank that holds a part of it.

    All those ranks call this. Dicts, lists and tuples are converted one tensor at a time, and
    other objects are returned as they are.
    """
    return torch_compat.map_only(Tensor, _whole_on_host, value)


def _whole_on_host(tensor: Tensor) -> Tensor:
    if isinstance(tensor, DTensor):
        mesh = tensor.device_mesh
        if mesh.get_coordinate() is None:
            raise UnsupportedError(
                f"this rank is not in {mesh}, so it cannot gather the tensor. Call to_cpu only on "
                "the ranks of that mesh."
            )
        tensor = summed(tensor)
        assert isinstance(tensor, DTensor)
        split = [axis for axis, p in enumerate(tensor.placements) if not p.is_replicate()]
        return _gather(tensor, [mesh.get_group(axis) for axis in split], mesh.device_type)
    if torch_compat.is_sharded_tensor(tensor):
        group = torch_compat.group_of_shards(tensor)
        return _gather(tensor, [group], torch_compat.collective_device(group))
    return tensor.detach().to("cpu", copy=True)


def _gather(tensor: Tensor, groups: list[Any], device: str) -> Tensor:
    """Each rank fills in its pieces, and the ranks add up the bits.

    That is exact for every dtype, and serves the uneven strided shards that an all-gather
    misplaces. HCCL takes no host tensors, so offloaded shards pass through the device.
    """
    size = math.prod(tensor.shape) * tensor.dtype.itemsize
    bits = torch.zeros(-(-size // 4) or 1, dtype=torch.int32, device=device)

    def typed(words: Tensor) -> Tensor:
        return words.view(torch.uint8)[:size].view(tensor.dtype).view(tensor.shape)

    for piece in pieces_of(tensor):
        typed(bits)[piece.place].copy_(piece.data)
    for group in groups:
        dist.all_reduce(bits, group=group)
    return typed(bits.cpu())
