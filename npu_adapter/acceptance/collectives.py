"""HCCL, with the dtypes that Megatron sends. The vendor's documents list fewer than its source."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial

import torch
import torch.distributed as dist
from torch import Tensor

from npu_adapter.acceptance.comparison import same
from npu_adapter.acceptance.definition import check, expect
from npu_adapter.ops.fallback import KERNEL_DTYPES

_DTYPES = (*KERNEL_DTYPES, torch.int32, torch.int64)
_hccl = partial(
    check,
    ranks=1,
    fix="No patch replaces this collective. Check the links between the cards with CANN's "
    "hccl_test, and that CANN is the one released with your torch_npu.",
)


def shares(dtype: torch.dtype) -> Tensor:
    """A row for each rank. Only four ranks add to any column, so that sums are exact in bf16."""
    world = dist.get_world_size()
    rank, column = torch.arange(world)[:, None], torch.arange(world * 8)
    return ((1 + (rank * 5 + column * 3) % 31) * ((rank + column) % world < 4)).to(dtype)


def own(dtype: torch.dtype) -> Tensor:
    return shares(dtype)[dist.get_rank()].to("npu")


@_hccl("all_reduce by sum, maximum and minimum")
def all_reduce() -> None:
    reductions: dict[str, Callable[..., Tensor]]
    reductions = {"SUM": torch.sum, "MAX": torch.amax, "MIN": torch.amin}
    for dtype in _DTYPES:
        for name, reduction in reductions.items():
            dist.all_reduce(tensor := own(dtype), getattr(dist.ReduceOp, name))
            same(name, tensor, reduction(shares(dtype), 0).to(dtype))


@_hccl("averages and pre-multiplied sums, as FSDP2 asks for")
def scaled_sums() -> None:
    total = shares(torch.float32).sum(0)
    quarter = dist._make_nccl_premul_sum(0.25)
    for op, wanted in (dist.ReduceOp.AVG, total / dist.get_world_size()), (quarter, total / 4):
        dist.all_reduce(tensor := own(torch.float32), op)
        expect(torch.allclose(tensor.cpu(), wanted), f"got {tensor[0]:g}, not {wanted[0]:g}")


@_hccl("broadcast and all_gather")
def copies() -> None:
    for dtype in (*_DTYPES, torch.uint8, torch.bool):
        dist.broadcast(tensor := own(dtype), dist.get_world_size() - 1)
        same("broadcast", tensor, shares(dtype)[-1])
        gathered = torch.empty(shares(dtype).numel(), dtype=dtype, device="npu")
        dist.all_gather_into_tensor(gathered, own(dtype))
        same("all_gather", gathered, shares(dtype).flatten())


@_hccl("coalesced reduce_scatter and all_gather in place, as the distributed optimizer does")
def in_place() -> None:
    for dtype in KERNEL_DTYPES:
        buffers = [own(dtype), own(dtype)]
        pairs = [(buffer.view(-1, 8)[dist.get_rank()], buffer) for buffer in buffers]
        with dist._coalescing_manager(dist.group.WORLD, async_ops=True) as reducing:
            for shard, buffer in pairs:
                dist.reduce_scatter_tensor(shard, buffer)
        reducing.wait()
        with dist._coalescing_manager(dist.group.WORLD, async_ops=True) as gathering:
            for shard, buffer in pairs:
                dist.all_gather_into_tensor(buffer, shard)
        gathering.wait()
        for buffer in buffers:
            same("the buffer", buffer, shares(dtype).sum(0))


@_hccl("all_to_all beyond fp32, with even and uneven splits, as Ulysses and experts do")
def all_to_all() -> None:
    rank, world = dist.get_rank(), dist.get_world_size()
    sizes = [4 + (rank + other) % 3 for other in range(world)]
    for dtype in _DTYPES:
        wanted = shares(dtype).view(world, world, 8)[:, rank]
        dist.all_to_all_single(got := torch.empty_like(own(dtype)), own(dtype))
        same("the even exchange", got, wanted.flatten())
        sent, expected = (
            torch.cat([row[:size] for row, size in zip(rows, sizes, strict=True)])
            for rows in (own(dtype).view(world, 8), wanted)
        )
        dist.all_to_all_single(got := torch.empty_like(sent), sent, sizes, sizes)
        same("the uneven exchange", got, expected)


@_hccl("batched sends and receives, as pipelines and the ring do", ranks=2)
def neighbours() -> None:
    rank, world = dist.get_rank(), dist.get_world_size()
    for dtype in KERNEL_DTYPES:
        got = torch.empty_like(sent := own(dtype))
        ops = [
            dist.P2POp(dist.isend, sent, (rank + 1) % world),
            dist.P2POp(dist.irecv, got, (rank - 1) % world),
        ]
        for work in dist.batch_isend_irecv(ops[::-1] if rank % 2 else ops):
            work.wait()
        same("what was received", got, shares(dtype)[rank - 1])


@_hccl("objects are gathered, as checkpoints do")
def objects() -> None:
    rank, world = dist.get_rank(), dist.get_world_size()
    wanted = ["x" * (other + 1) for other in range(world)]
    everywhere, on_first = [None] * world, [None] * world
    dist.all_gather_object(everywhere, wanted[rank])
    dist.gather_object(wanted[rank], None if rank else on_first)
    expect(everywhere == wanted, f"all_gather_object gave {everywhere}")
    expect(rank or on_first == wanted, f"gather_object gave {on_first}")


@check("float64 is stored and reduced without losing a bit", "hccl", ranks=1)
def float64() -> None:
    values = 1.7e9 + shares(torch.float64) / 1024
    dist.all_reduce(tensor := values[dist.get_rank()].to("npu"))
    same("the sum", tensor, values.sum(0))
