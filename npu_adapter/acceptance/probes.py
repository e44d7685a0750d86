"""Probes of the device, of processes and of HCCL. A kernel's probes are in its own module."""

from __future__ import annotations

import os
from multiprocessing.reduction import ForkingPickler

import torch
import torch.distributed as dist
import torch_npu

from npu_adapter.acceptance.collectives import own, shares
from npu_adapter.acceptance.comparison import same
from npu_adapter.acceptance.definition import expect, probe


@probe("the device adds and multiplies in float64")
def float64_arithmetic() -> None:
    x = 1e9 + torch.arange(8, dtype=torch.float64) / 1024
    on_device = x.to("npu")
    same("the result", on_device * 2 + on_device, x * 3)


@probe("a forked child can read pinned memory")
def pinned_after_fork() -> None:
    pinned = torch.arange(8, device="npu").to("cpu", non_blocking=True)
    torch_npu.npu.synchronize()
    if not (child := os.fork()):
        try:
            os._exit(pinned.tolist() != list(range(8)))
        finally:
            os._exit(2)
    status = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
    expect(not status, f"the child ended with status {status}")


@probe("a device tensor can be exported to another process")
def shared_tensor() -> None:
    ForkingPickler.dumps(torch.ones(8, device="npu"))


@probe("HCCL reduces float64 itself", ranks=2)
def hccl_float64() -> None:
    dist.distributed_c10d.all_reduce(tensor := own(torch.float64))  # Past the hccl patch.
    same("the sum", tensor, shares(torch.float64).sum(0))


@probe("HCCL multiplies in bf16", ranks=2)
def hccl_product() -> None:
    tensor = torch.full(
        [8], 3.0 if dist.get_rank() < 2 else 1.0, dtype=torch.bfloat16, device="npu"
    )
    dist.all_reduce(tensor, dist.ReduceOp.PRODUCT)
    same("the product", tensor, torch.full([8], 9.0, dtype=torch.bfloat16))


@probe("this CANN has the group calls that coalescing with device= needs", ranks=2)
def hccl_group_calls() -> None:
    tensors = [own(torch.float32), own(torch.float32)]
    with dist._coalescing_manager(dist.group.WORLD, tensors[0].device, async_ops=True) as manager:
        for tensor in tensors:
            dist.all_reduce(tensor)
    manager.wait()
    same("the sums", torch.stack(tensors), shares(torch.float32).sum(0).expand(2, -1))


# Last, since it leaves ranks on a card that is not theirs.
@probe("two ranks can share one card", ranks=2, seconds=30)
def shared_card() -> None:
    group = dist.new_group([0, 1])
    if dist.get_rank() < 2:
        expect(os.environ.get("LOCAL_WORLD_SIZE") != "1", "not tried: each rank has its own node")
        torch_npu.npu.set_device(0)
        dist.all_reduce(tensor := torch.ones(8, device="npu"), group=group)
        same("the sum", tensor, torch.full([8], 2.0))
