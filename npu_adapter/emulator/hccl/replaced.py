"""The functions of torch.distributed that torch_npu replaces, with their narrower signatures."""

from __future__ import annotations

import warnings
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed import distributed_c10d as c10d

__all__ = ["batch_isend_irecv", "gather", "gather_object"]

_stock_batch, _stock_gather = dist.batch_isend_irecv, dist.gather


def batch_isend_irecv(p2p_op_list: list[dist.P2POp]) -> list[dist.Work]:
    """One work for the whole list."""
    first = p2p_op_list[0]
    if first.tensor.device.type != "npu":
        return _stock_batch(p2p_op_list)
    group = first.group or c10d._get_default_group()
    backend: Any = group._get_backend(first.tensor.device)
    if not hasattr(backend, "batch_isend_irecv"):
        return _stock_batch(p2p_op_list)
    backend._group.check_coalescing_card()  # From CANN 9 on, torch_npu coalesces the list.
    kinds = [op.op.__name__ for op in p2p_op_list]
    tensors = [op.tensor for op in p2p_op_list]
    return [backend.batch_isend_irecv(kinds, tensors, [op.group_peer for op in p2p_op_list])]


def gather(
    tensor: Tensor,
    gather_list: list[Tensor] | None = None,
    dst: int = 0,
    group: Any = None,
    async_op: bool = False,
) -> dist.Work | None:
    """An all-gather in disguise: every rank allocates the whole result."""
    if tensor.device.type != "npu" or c10d._rank_not_in_group(group):
        return _stock_gather(tensor, gather_list, dst, group, async_op)
    c10d._validate_output_list_for_rank(dist.get_rank(), dst, gather_list)
    if gather_list:
        warnings.warn("HCCL has no gather, so it is done with allgather.", stacklevel=2)
    shapes: list[Any] = [t.shape for t in gather_list or ()] or [None] * dist.get_world_size(group)
    dist.broadcast_object_list(shapes, dst, group)
    outputs = gather_list or [torch.empty(s, dtype=tensor.dtype, device="npu") for s in shapes]
    return dist.all_gather(outputs, tensor, group, async_op)


def gather_object(
    obj: Any,
    object_gather_list: list[Any] | None = None,
    dst: int | None = None,
    group: Any = None,
    group_dst: int | None = None,
) -> None:
    if group_dst is not None:
        if dst is not None:
            raise ValueError("Cannot specify both dst and group_dst")
        dst = dist.get_global_rank(group or c10d._get_default_group(), group_dst)
    if c10d._rank_not_in_group(group):
        return
    dst = dst or 0
    c10d._validate_output_list_for_rank(dist.get_rank(), dst, object_gather_list)
    device = c10d._get_object_coll_device(group)
    data, size = c10d._object_to_tensor(obj, device, group)
    sizes = [torch.empty_like(size) for _ in range(dist.get_world_size(group))]
    dist.all_gather(sizes, size, group)
    data.resize_(max(int(size) for size in sizes))
    received = [torch.empty_like(data) for _ in sizes] if object_gather_list else None
    gather(data, received, dst, group)
    if object_gather_list and received:
        for rank, (pickled, size) in enumerate(zip(received, sizes, strict=True)):
            object_gather_list[rank] = c10d._tensor_to_object(pickled, size, group)
