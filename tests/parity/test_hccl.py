"""Reference: the same collectives without the adapter."""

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
    import os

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
