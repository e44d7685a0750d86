import os
import threading

import pytest
import torch
import torch.distributed as dist
from torch.distributed import ReduceOp

from tests.support.errors import error_of

emulated = pytest.mark.emulated


def npu(*values, dtype=torch.float32):
    return torch.tensor(values, dtype=dtype, device="npu")


@emulated(world=3)
def test_reductions():
    rank = dist.get_rank()
    cases = [(ReduceOp.SUM, 6), (ReduceOp.MAX, 3), (ReduceOp.PRODUCT, 6), (ReduceOp.AVG, 2)]
    for op, expected in [*cases, (dist._make_nccl_premul_sum(2.0), 12)]:
        dist.all_reduce(x := npu(rank + 1), op)
        assert x.item() == expected
    for dtype in (torch.bfloat16, torch.int16, torch.uint8, torch.int64, torch.bool):
        dist.all_reduce(x := npu(rank, 0, dtype=dtype))
        assert torch.equal(x, npu(3, 0, dtype=dtype))
    dist.all_reduce(x := npu(40000, dtype=torch.float16), ReduceOp.AVG)
    assert x.isinf().item()
    dist.reduce(x := npu(1), dst=1)
    assert x.item() == (3 if rank == 1 else 1)
    whole = npu(1, 2, 3)
    dist.reduce_scatter_tensor(whole[rank : rank + 1], whole)
    assert whole[rank] == 3 * (rank + 1)
    dist.reduce_scatter(x := npu(*[0] * (rank + 1)), [npu(1), npu(2, 2), npu(3, 3, 3)])
    assert x.tolist() == [3 * (rank + 1)] * (rank + 1)


@emulated(world=3)
def test_data_movement():
    rank = dist.get_rank()
    dist.broadcast(x := npu(rank + 2**-40, dtype=torch.float64), src=2)
    assert x.item() == 2 + 2**-40
    dist.all_gather(shares := [npu(), npu(0), npu(0, 0)], npu(*[rank] * rank))
    assert [share.tolist() for share in shares] == [[], [1], [2, 2]]
    dist.scatter(x := npu(0), [npu(5), npu(6), npu(7)] if rank == 1 else None, src=1)
    assert x.item() == 5 + rank
    sent = npu(0, 1, 1) + 10 * rank
    dist.all_to_all_single(
        x := npu(*[0] * (3 * (rank + 1) % 9)), sent, [(rank + 1) % 3] * 3, [1, 2, 0]
    )
    assert x.tolist() == [[0, 10, 20], [1, 1, 11, 11, 21, 21], []][rank]
    dist.all_to_all(shares := [npu(0), npu(0), npu(0)], list((npu(0, 1, 2) + 10 * rank).split(1)))
    assert torch.cat(shares).tolist() == [rank, 10 + rank, 20 + rank]
    objects = [None] * 3 if rank == 2 else None
    dist.gather_object("x" * rank, objects, group_dst=2)
    assert objects == (["", "x", "xx"] if rank == 2 else None)


@emulated(world=2)
def test_limits():
    x, wide = npu(1, 2, 3, 4), npu(1, 2, dtype=torch.float64)
    flags = npu(1, 0, dtype=torch.bool)
    refused = [
        ("Unsupported data type", dist.all_reduce, wide),
        ("Unsupported data type", dist.reduce_scatter_tensor, wide[:1], wide),
        ("Unsupported data type", dist.reduce_scatter_tensor, flags[:1], flags),
        ("BOR", dist.all_reduce, x.int(), ReduceOp.BOR),
        ("PRODUCT", dist.all_reduce, x.bfloat16(), ReduceOp.PRODUCT),
        ("AVG", dist.all_reduce, x.int(), ReduceOp.AVG),
        ("device type cpu", dist.all_reduce, x.cpu()),
        ("contiguous", dist.all_reduce, x.view(2, 2).t()),
        ("contiguous", dist.all_gather_into_tensor, x, x[::2]),
        (
            "contiguous",
            dist.batch_isend_irecv,
            [dist.P2POp(dist.isend, x[::2], 1 - dist.get_rank())],
        ),
        ("identical type", dist.all_gather_into_tensor, x, x[:2].half()),
        ("shares", dist.all_gather_into_tensor, x, x),
        ("0D", dist.all_to_all_single, x[0], x[1]),
        ("recvAnysource", dist.recv, x),
    ]
    for cause, function, *args in refused:
        assert cause in str(error_of(function, *args)), (cause, function)
    dist.all_reduce(x)
    assert x.tolist() == [2, 4, 6, 8]


@emulated(world=2)
def test_a_missing_wait_shows():
    rank = dist.get_rank()
    for wait in (lambda w: w.wait(), lambda w: w.get_future(), lambda w: torch.npu.synchronize()):
        work = dist.all_reduce(x := npu(1), async_op=True)
        assert x.isnan().item()
        wait(work)
        assert x.item() == 2

    whole = npu(0, 0).fill_(rank)
    with dist._coalescing_manager(async_ops=True) as manager:
        dist.all_gather_into_tensor(whole, whole[rank : rank + 1])
    assert whole[rank] == rank and whole[1 - rank].isnan()
    manager.wait()
    assert whole.tolist() == [0, 1]

    # One group's collectives are ordered among themselves, and with no other group's.
    other = dist.new_group()
    dist.all_reduce(x := npu(1), async_op=True)
    dist.all_reduce(y := npu(1), group=other, async_op=True)
    dist.all_reduce(x, async_op=True).wait()
    assert x.item() == 4 and y.isnan().item()
    torch.npu.synchronize()


@emulated(world=2)
def test_point_to_point():
    from npu_adapter import emulator

    rank, peer = dist.get_rank(), 1 - dist.get_rank()
    emulator.reset_usage()
    operations = [
        dist.P2POp(dist.isend, npu(rank), peer),
        dist.P2POp(dist.irecv, x := npu(9), peer),
    ]
    [work] = dist.batch_isend_irecv(operations)
    assert x.isnan().item()
    work.wait()
    assert x.item() == peer
    dist.all_gather_into_tensor(npu(0, 0), x)
    assert emulator.usage().collectives == {"send": (1, 4), "recv": (1, 4), "all_gather": (1, 8)}

    # Tags do not choose among messages.
    if rank == 0:
        dist.send(npu(1), 1, tag=1), dist.send(npu(2), 1, tag=2)
    else:
        dist.recv(x, 0, tag=2), dist.recv(y := npu(0), 0, tag=1)
        assert (x.item(), y.item()) == (1, 2)


@emulated(world=2)
def test_two_ranks_cannot_both_send_first():
    peer = 1 - dist.get_rank()
    sending, receiving = dist.isend(npu(1), peer), dist.irecv(npu(0), peer)
    sending.wait()
    assert "a card would hang" in error_of(receiving.wait)


@emulated(world=2)
def test_a_late_peer_ends_the_process_unless_waits_block():
    from datetime import timedelta

    import torch_npu

    from npu_adapter.emulator.hccl import timeouts

    def group(name, link=60, collective=60):
        store = dist.PrefixStore(name, dist.distributed_c10d._get_default_store())
        made = torch_npu._C._distributed_c10d.ProcessGroupHCCL(store, dist.get_rank(), 2)
        made._group._limits = timeouts.Limits(*(timedelta(seconds=s) for s in (link, collective)))
        return made

    assert [limit.total_seconds() for limit in timeouts.limits()] == [140, 1836]
    unlinked, linked = group("a", link=0.05), group("b")
    linked.allreduce([npu(1)]).wait()
    linked._group._limits = linked._group._limits._replace(collective=timedelta(seconds=0.05))
    os.environ["HCCL_BLOCKING_WAIT"] = "1"
    blocking = group("c", link=0.05)
    if dist.get_rank() == 0:
        for late, variable in ((unlinked, "HCCL_CONNECT_TIMEOUT"), (linked, "HCCL_EXEC_TIMEOUT")):
            with pytest.raises(timeouts.WatchdogExit, match=variable):
                late.recv([npu(0)], 1, 0).wait()
        assert error_of(blocking.recv([npu(0)], 1, 0).wait).startswith("RuntimeError")
    dist.barrier()


@emulated(world=2)
def test_abort_frees_a_waiting_thread():
    import torch_npu

    store = dist.PrefixStore("own", dist.distributed_c10d._get_default_store())
    group = torch_npu._C._distributed_c10d.ProcessGroupHCCL(store, dist.get_rank(), 2)
    group.allreduce([x := npu(1)]).wait()
    assert x.item() == 2
    if dist.get_rank() == 0:
        work = group.allreduce([x])
        threading.Timer(0.1, group.abort_hccl_comm, ["the peer is lost"]).start()
        assert "failed" in error_of(work.wait)
        assert "the peer is lost" in error_of(group.allreduce, [x])
    dist.barrier()


@emulated(world=2)
def test_fsdp2_trains_like_one_process():
    from torch.distributed.fsdp import fully_shard

    torch.manual_seed(0)
    sharded, whole, batch = torch.nn.Linear(4, 3), torch.nn.Linear(4, 3), torch.randn(2, 4)
    whole.load_state_dict(sharded.state_dict())
    fully_shard(sharded.npu())
    for model, rows in ((sharded, batch[dist.get_rank(), None].npu()), (whole, batch)):
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
        for _ in range(2):
            model(rows).square().mean().backward()
            optimizer.step()
    torch.testing.assert_close(sharded.weight.full_tensor().cpu(), whole.weight)
