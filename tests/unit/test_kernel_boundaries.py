"""Our calls match float64 torch on both sides of their kernels' limits, on each chip."""

import os
from unittest import mock

import pytest
import torch
import torch.distributed as dist

from tests.support.kernels import BF16, F32, distance, leaf, needs_emulator, sample, with_gradients
from tests.support.ranks import on_npu

pytestmark = needs_emulator
ADD = "npu_grouped_matmul_add_"


def integers(*shape):
    """Their products and sums are exact."""
    return torch.randint(-3, 4, shape).double()


def accumulate(counts, height, width):
    """The launches, and the bytes of temporaries."""
    from npu_adapter import emulator
    from npu_adapter.ops.grad_accumulation import accumulate_grouped

    x, dy = integers(sum(counts), width), integers(sum(counts), height)
    exact = integers(len(counts) + 2, height, width)
    operands, buffer = (x.to("npu", BF16), dy.to("npu", BF16)), exact.float().to("npu")
    for _ in range(2):
        emulator.reset_usage()
        before = torch.npu.memory_allocated()
        accumulate_grouped(*operands, buffer[1:-1].unbind(), counts)
        usage = emulator.usage()
        for total, rows, grad in zip(exact[1:-1], x.split(counts), dy.split(counts), strict=True):
            total += grad.t() @ rows
    assert torch.equal(buffer.cpu().double(), exact), (height, width)
    return usage.launches[ADD], usage.peak_memory - before


def weight_gradients():
    from npu_adapter.ops import grad_accumulation
    from npu_adapter.ops.fallback import fallbacks

    assert accumulate([3], 65535, 2)[0] == accumulate([3], 2, 65535)[0] == 1
    assert accumulate([3], 65536, 2)[0] == accumulate([3], 2, 65536)[0] == 4
    assert accumulate([2, 0, 1], 65537, 2)[0] == 10
    launches, temporaries = accumulate([3], 151936, 8)
    assert launches == 10 and temporaries < 151936 * 8 * 4 / 20
    assert [accumulate([1] * groups, 2, 2)[0] for groups in (1024, 1025)] == [1, 2]
    with mock.patch.multiple(grad_accumulation, _MOST_ELEMENTS=64, _PIECE=4):
        assert accumulate([9], 8, 3)[0] == 6
        assert accumulate([1] * 5, 4, 8)[0] == 3
    return list(fallbacks)


def with_sink(q, k, v, sink):
    scores = torch.einsum("qnd,knd->nqk", q, k)
    weights = torch.cat([scores, sink[:, None, None].expand(-1, len(q), 1)], -1).softmax(-1)
    return torch.einsum("nqk,knd->qnd", weights[..., :-1], v)


def other_kernels():
    from npu_adapter.ops.attention import Options, Packing, attention
    from npu_adapter.ops.fallback import fallbacks
    from npu_adapter.ops.gelu import as_torchs_kernels
    from npu_adapter.ops.grouped_matmul import grouped_matmul
    from npu_adapter.ops.paged_attention import unpaged_attention

    def compare(ours, plain, *inputs, dtype=F32, within=1e-5):
        leaves = [leaf(x, dtype) for x in inputs]
        exact = [x.to(dtype).double().requires_grad_() for x in inputs]
        found, wanted = (
            with_gradients(ours(*leaves), *leaves),
            with_gradients(plain(*exact), *exact),
        )
        assert distance([x.cpu() for x in found], wanted) < within

    packing = Packing((6,), (6,))
    compare(
        lambda q, k, v, sink: attention(q, k, v, Options(1, packing=packing, sink=sink)),
        with_sink,
        *(sample(6, 2, 16), sample(6, 2, 16), sample(6, 2, 8), sample(2)),
    )
    compare(
        lambda x, a, b: grouped_matmul(x, [a, b.mT], (1, 3)),
        lambda x, a, b: torch.cat([x[:1] @ a, x[1:] @ b.mT]),
        *(sample(4, 8), sample(8, 8), sample(8, 8)),
        dtype=torch.float16,
        within=2e-3,
    )
    with as_torchs_kernels():
        compare(torch.nn.functional.gelu, torch.nn.functional.gelu, sample(*[2] * 9))
    cache = torch.empty(262145, 1, 1, 16, dtype=BF16, device="npu")
    cache[:3] = 2
    assert unpaged_attention(cache[:1], cache, cache, 3, Options(1)).unique().tolist() == [2]
    return [reason for _, reason in fallbacks]


@pytest.mark.parametrize("chip", ["A2", "A3", "A5"])
def test_every_chip_gives_the_right_numbers(chip):
    def run(function):
        env = {"NPU_ADAPTER_CHIP": chip}
        return on_npu(function, env=env, disable=["kernel_guard"], init=False)[0]

    assert not run(weight_gradients)
    assert run(other_kernels) == ["there is a sink in float32, on an A5"] * (chip == "A5")


def reasons_for_pieces():
    import acl

    from npu_adapter.ops import tp_overlap

    x = torch.ones(4, 256, dtype=BF16, device="npu")
    w = torch.ones(256, 8, dtype=BF16, device="npu")

    def reason(chip="A2", cards="0,1,2,3,4,5,6,7"):
        variables = {"NPU_ADAPTER_CHIP": chip, "ASCEND_RT_VISIBLE_DEVICES": cards}
        with mock.patch.dict(os.environ, variables):
            return tp_overlap.why_not_fused(x, w, dist.new_group())

    found = {"two meshes": reason(cards="7,8,9,10,11,12,13,14")}
    with mock.patch.object(acl.rt, "get_devices_topo", return_value=(1 + dist.get_rank(), 0)):
        found["PCIe, says one rank"] = reason()
    with mock.patch.dict("sys.modules", acl=None):
        found["no acl"] = reason()
    found["A5"], found["one mesh"] = reason("A5"), reason(cards="8,9,10,11,12,13,14,15")
    with mock.patch.dict("sys.modules", acl=None):
        found["A3"] = reason("A3")
    os.environ["NPU_ADAPTER_CHIP"], group = "A3", dist.group.WORLD
    with mock.patch.object(tp_overlap, "_MOST_BYTES", 63):
        products = tp_overlap.gather_matmul(x, w, group)[0], tp_overlap.matmul_scatter(x, w, group)
    return found, [product.unique().tolist() for product in products], fused_launches()


def fused_launches():
    from npu_adapter import emulator

    return [name for name in emulator.usage().launches if name.startswith("npu_")]


def test_the_fused_collectives_run_only_over_hccs_and_within_their_size():
    for found, products, launches in on_npu(reasons_for_pieces, world=2, deterministic=False):
        assert found["A3"] is None and found["one mesh"] is None
        assert "not documented" in found["A5"]
        for case in ("two meshes", "PCIe, says one rank", "no acl"):
            assert "does not confirm that HCCS" in found[case], case
        assert products == [[256], [512]] and not launches


def one_card_each():
    import torch_npu

    from npu_adapter.ops import tp_overlap

    x = torch.ones(256, 256, dtype=BF16, device="npu")
    with (
        mock.patch.dict(os.environ, ASCEND_RT_VISIBLE_DEVICES=str(7 + dist.get_rank())),
        mock.patch.multiple(torch_npu.npu, current_device=lambda: 0, device_count=lambda: 1),
    ):
        return tp_overlap.why_not_fused(x, x, dist.group.WORLD)


def test_ranks_that_each_see_one_card_take_pieces():
    for reason in on_npu(one_card_each, world=2, deterministic=False):
        assert "does not confirm that HCCS" in reason
