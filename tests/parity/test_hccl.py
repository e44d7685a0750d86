"""Reference: the same collectives without the adapter."""

import os
from datetime import timedelta
from unittest import mock

import pytest
import torch
import torch.distributed as dist

from tests.support.errors import error_of
from tests.support.rank import device
from tests.support.ranks import RankFailure, on_npu, on_reference

TIMESTAMP = 1_798_181_234.123456


def reductions():
    rank, results = dist.get_rank(), {}

    def values():
        exact = [TIMESTAMP + rank * 1e-6, 1e-300 * (rank + 1), -rank, 0.1]
        return torch.tensor(exact, dtype=torch.float64, device=device())

    for name in ("SUM", "MIN", "MAX", "PRODUCT"):
        results[name] = values()
        dist.all_reduce(results[name], op=getattr(dist.ReduceOp, name))
    results["async"] = values()
    dist.all_reduce(tensor=results["async"], async_op=True).wait()
    results["scalar"] = values()[0].clone()
    dist.all_reduce(results["scalar"], dist.ReduceOp.MIN)
    root = values()
    dist.reduce(root, dst=1)
    results["reduce"] = root if rank == 1 else None
    results["scatter"] = values()[:2].clone()
    dist.reduce_scatter_tensor(results["scatter"], values())
    results["subgroup"] = values()
    dist.all_reduce(results["subgroup"], group=dist.new_group([1], backend="nccl"))
    return results


def test_float64_reductions_are_exact():
    ours = on_npu(reductions, world=2)
    torch.testing.assert_close(list(ours), list(on_reference(reductions, world=2)), rtol=0, atol=0)
    assert ours[1]["MIN"][0].item() == TIMESTAMP


def join(args, kwargs):
    torch.npu.set_device(0)
    dist.init_process_group(*args, **kwargs)
    return dist.get_backend_config(), dist.get_backend(dist.new_group([0], None, dist.Backend.NCCL))


@pytest.mark.parametrize(
    ("args", "kwargs", "config"),
    [
        (["nccl"], {}, "npu:hccl"),
        ([], {"backend": "NCCL", "device_id": torch.device("cuda", 0)}, "npu:hccl"),
        (["cpu:gloo,cuda:nccl"], {}, "cpu:gloo,npu:hccl"),
    ],
)
def test_nccl_is_mapped_however_it_is_asked_for(args, kwargs, config):
    assert on_npu(join, args, kwargs, init=False) == [(config, "hccl")]


def gather_objects():
    rank = int(os.environ["RANK"])
    torch.cuda.set_device(rank)
    dist.init_process_group("nccl", device_id=torch.device("cuda", rank))
    lists = []
    for group in (None, dist.new_group(backend="gloo")):
        lists.append([None, None] if rank == 1 else None)
        dist.gather_object({"rank": rank}, lists[-1], dst=1, group=group)
    return lists


def test_objects_are_gathered_on_hccl_and_gloo_after_a_device_id():
    everyone = [{"rank": 0}, {"rank": 1}]
    assert on_npu(gather_objects, world=2, init=False) == [[None, None], [everyone, everyone]]


def group_options():
    from megatron.core import parallel_state

    config = {"tp": {"max_ctas": 4, "is_high_priority_stream": True, "hccl_buffer_size": 64}}
    options = parallel_state.get_nccl_options("tp", config)
    group = parallel_state.create_group([0], backend="nccl", pg_options=options)
    return (
        options.hccl_config,
        dist.get_backend(group),
        parallel_state.get_nccl_options("dp", config),
    )


def test_group_options_become_hccls():
    results = on_npu(group_options)
    assert results == [({"hccl_buffer_size": 64}, "hccl", None)]
    assert "HCCL has no max_ctas" in results.output
    assert "TORCH_HCCL_HIGH_PRIORITY" in results.output


def each_failure():
    double = torch.ones(1, dtype=torch.float64, device=device())
    return error_of(dist.all_reduce, double), error_of(group_options)


def test_off_float64_and_options_fail():
    float64, options = on_npu(each_failure, disable=["hccl"])[0]
    assert "double" in float64.lower() or "float64" in float64
    assert options


def test_off_nccl_is_not_there():
    with pytest.raises(RankFailure, match=r"(?i)nccl"):
        on_npu(join, ["nccl"], {}, init=False, disable=["hccl"])


def options_from_yaml():
    import yaml
    from megatron.core.parallel_state import get_nccl_options

    def config(text):
        options = get_nccl_options("dp", yaml.safe_load(text))
        return options and options.hccl_config

    empty = ["", "dp:", "dp: {hccl_buffer_size: }", "tp:\ndp: {hccl_algo: , hccl_buffer_size: 8}"]
    wrong = ["dp: 200", "dp: [hccl_buffer_size]", "dp: {hccl_buffer_size: 1.5}"]
    return [config(text) for text in empty], [error_of(config, text) for text in wrong]


def test_empty_yaml_asks_for_nothing_and_wrong_yaml_names_the_group():
    configs, errors = on_npu(options_from_yaml)[0]
    assert configs == [None, None, {}, {"hccl_buffer_size": 8}]
    assert all(error.startswith("AdapterError: The group 'dp'") for error in errors)


def variables_after(cases):
    names, found = ("HCCL_CONNECT_TIMEOUT", "HCCL_EXEC_TIMEOUT"), []
    torch.npu.set_device(0)
    for backend, seconds, chosen in cases:
        for name in names:
            os.environ.pop(name, None)
        os.environ.update(dict.fromkeys(names, chosen) if chosen else {})
        timeout = seconds and timedelta(seconds=seconds)
        dist.init_process_group(backend, None, timeout, 1, 0, dist.HashStore())
        dist.destroy_process_group()
        found.append(tuple(map(os.environ.get, names)))
    return found


def test_the_timeout_reaches_hccl_unless_the_user_has_chosen():
    expected = {
        ("nccl", None, None): ("600", None),
        ("nccl", 10, None): ("120", None),
        (None, 3600, None): ("3600", "3570"),
        ("cpu:gloo,cuda:nccl", 86400, None): ("7200", "86370"),
        ("nccl", 3600, "200"): ("200", "200"),
        ("gloo", 3600, None): (None, None),
    }
    assert on_npu(variables_after, list(expected), init=False) == [list(expected.values())]


def memory_kept_by_batches():
    """The emulator's own work keeps every tensor, so one that keeps none stands in for it."""
    work = mock.Mock(**{"is_completed.return_value": False})
    backend = type(dist.group.WORLD._get_backend(device()))
    resting, kept = torch.npu.memory_allocated(), []

    def send(*sizes):
        tensors = [torch.zeros(size, dtype=torch.uint8, device=device()) for size in sizes]
        return dist.batch_isend_irecv([dist.P2POp(dist.isend, t, 0) for t in tensors])

    def note():
        kept.append((torch.npu.memory_allocated() - resting) // 4096)

    with mock.patch.object(backend, "batch_isend_irecv", lambda *call: work):
        (handle,) = send(4096, 4096)
        note()
        handle.wait()
        note()
        send(4096, 4096)
        for is_over in (False, True):
            work.is_completed.return_value = is_over
            send(1)[0].wait()
            note()
    return kept


def test_a_batch_keeps_the_memory_of_dropped_tensors_until_it_is_over():
    assert on_npu(memory_kept_by_batches) == [[2, 0, 2, 0]]


def exchange_from_swapped_cards():
    from megatron.core.pipeline_parallel.p2p_communication import _batched_p2p_ops

    rank = int(os.environ["RANK"])
    torch.npu.set_device(peer := 1 - rank)
    dist.init_process_group("hccl")
    sent, received = (torch.full((2, 2), float(n), device="npu") for n in (rank, -1))
    strided = error_of(dist.batch_isend_irecv, [dist.P2POp(dist.isend, sent[:, :1], peer)])
    for work in _batched_p2p_ops(
        tensor_send_prev=None,
        tensor_recv_prev=received,
        tensor_send_next=sent,
        tensor_recv_next=None,
        group=dist.group.WORLD,
        prev_pipeline_rank=peer,
        next_pipeline_rank=peer,
    ):
        work.wait()
    return received.mean().item(), "must be contiguous" in strided


def test_pipeline_transfers_work_from_any_card_only_with_the_patch():
    assert on_npu(exchange_from_swapped_cards, world=2, init=False) == [(1, True), (0, True)]
    with pytest.raises(RankFailure, match="hcclGroupEnd"):
        on_npu(exchange_from_swapped_cards, world=2, init=False, disable=["hccl"])
