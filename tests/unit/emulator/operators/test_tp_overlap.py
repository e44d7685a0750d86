"""The emulator's fused matmuls and collectives keep the card's limits."""

import pytest
import torch
import torch.distributed as dist

from tests.unit.emulator.operators.limits import assert_each_raises, ones


@pytest.mark.emulated(world=2)
def test_results_and_limits():
    gather, scatter = torch.ops.npu.npu_all_gather_base_mm, torch.ops.npu.npu_mm_reduce_scatter_base
    name, other = (
        group._get_backend(torch.device("npu")).get_hccl_comm_name(dist.get_rank())
        for group in (dist.group.WORLD, dist.new_group())
    )
    half = torch.bfloat16
    x, w = ones(2, 256, dtype=half) * (dist.get_rank() + 1), ones(256, 4, dtype=half)
    product, gathered = gather(x, w, name, 2)
    assert product[:, 0].tolist() == [256, 256, 512, 512] and gathered.shape == (4, 256)
    assert gather(x, w, name, 2, gather_output=False)[1].numel() == 0
    assert scatter(x, w, name, 2).tolist() == [[768] * 4]
    calls = {
        "one of (2, 4, 8)": lambda: gather(x, w, name, 3),
        "the group has 2": lambda: gather(x, w, name, 4),
        "[256, 65535)": lambda: gather(x[:, :255].contiguous(), w[:255], name, 2),
        "float16 or bfloat16": lambda: gather(x.float(), w.float(), name, 2),
        "not be transposed": lambda: gather(w.t(), w, name, 2),
        "bias other than zero": lambda: gather(x, w, name, 2, bias=w[0]),
        "divisible": lambda: scatter(x[:1], w, name, 2),
        "get_hccl_comm_name": lambda: scatter(x, w, "guessed", 2),
        "one group": lambda: scatter(x, w, other, 2),
    }
    assert_each_raises(calls)
