"""DistributedAttention against attention on one rank, and against Ulysses' known defects."""

import copy
import subprocess
import sys

import pytest
import torch
import torch.distributed as dist
from torch.nn import functional

from npu_adapter.acceptance import plain
from npu_adapter.parallel import DistributedAttention
from tests.support.context_parallel import zigzag_rows
from tests.support.errors import error_of
from tests.support.rank import device
from tests.support.ranks import ROOT, clean_env, compared_with, has_npu, on_npu

RANKS, LENGTH = 4, 16
RANDOM_MASK = (torch.arange(LENGTH**2).view(LENGTH, -1) % 3 == 0) | torch.eye(LENGTH).bool()

CASES = {
    "contiguous": {},
    "batch 1": {"batch": 1},
    "causal in Megatron's order": {"order": "zigzag"},
    "one KV head for four ranks": {"kv_heads": 1},
    "two KV heads for four ranks": {"kv_heads": 2, "order": "zigzag"},
    "six KV heads for four ranks": {"heads": 12, "kv_heads": 6},
    "narrower values": {"value_dim": 2},
    "longer keys": {"keys": 24, "order": "zigzag"},
    "a mask in Megatron's order": {"order": "zigzag", "mask": RANDOM_MASK},
    "asynchronous, batch 1": {"batch": 1, "asynchronous": True},
    "asynchronous, batch 2": {"asynchronous": True},
}


def plain_attention(query, key, value, visible=None):
    """The reference in DistributedAttention's layout, batch first. It is causal without a mask."""
    if visible is None:
        visible = torch.ones(query.shape[1], key.shape[1], dtype=torch.bool).tril()
    operands = (x.transpose(0, 1) for x in (query, key, value))
    return plain.attention(*operands, ~visible.to(query.device), scale=1).transpose(0, 1)


def ours_and_exact(
    order="contiguous",
    batch=2,
    heads=8,
    kv_heads=4,
    value_dim=4,
    keys=LENGTH,
    mask=None,
    asynchronous=False,
):
    def shard(tensor):
        if order == "contiguous":
            return tensor.chunk(RANKS, 1)[dist.get_rank()]
        return tensor[:, zigzag_rows([tensor.shape[1]], RANKS, dist.get_rank())]

    torch.manual_seed(0)
    shapes = [(LENGTH, heads, 4), (keys, kv_heads, 4), (keys, kv_heads, value_dim)]
    whole = [torch.randn(batch, *shape).double().requires_grad_() for shape in shapes]
    output = plain_attention(*whole, mask)
    grad = torch.randn_like(output)
    exact = [shard(x).float() for x in (output, *torch.autograd.grad(output, whole, grad))]

    inputs = [shard(x.detach()).float().to(device()).requires_grad_() for x in whole]
    attention = DistributedAttention(plain_attention, dist.group.WORLD, order=order)
    mask = None if mask is None else mask.to(device())
    if asynchronous:
        finish, other = attention.start(*inputs), attention.start(*(x * 2 for x in inputs))
        other()
        output = finish()
        assert "finished already" in error_of(finish)
    else:
        output = attention(*inputs, visible=mask)
    grads = torch.autograd.grad(output, inputs, shard(grad).float().to(device()))
    return [output, *grads], exact


def refusals():
    x = torch.ones(2, 4, 8, 4, device=device())
    attention = DistributedAttention(plain_attention, dist.group.WORLD)
    zigzag = DistributedAttention(plain_attention, dist.group.WORLD, order="zigzag")
    flat = DistributedAttention(lambda q, k, v: q.flatten(2), dist.group.WORLD)
    local_mask = torch.ones(4, 4, dtype=torch.bool, device=device())
    return {
        "6 heads among 4 ranks": error_of(attention, *[x[:, :, :6]] * 3),
        "8 query heads cannot share 3": error_of(attention, x, *[x[:, :, :3]] * 2),
        "12 tokens": error_of(zigzag, *[x[:, :3]] * 3),
        "[batch, sequence, heads, dim]": error_of(attention, *[x[0]] * 3),
        "[..., 16, 16]": error_of(attention, x, x, x, local_mask),
        "here [2, 16, 2, 4]": error_of(flat, x, x, x),
        "'zigzag'": error_of(DistributedAttention, plain_attention, order="striped"),
        "mesh['cp']": error_of(attention.set_context_parallel_group, [0, 1]),
    }


def switching_groups():
    from torch.distributed.device_mesh import init_device_mesh

    attention = DistributedAttention(lambda q, k, v: (seen.append(tuple(q.shape)), v)[1])
    seen, x = [], torch.ones(2, 4, 8, 4, device=device())
    mesh = init_device_mesh("npu", (2, 2), mesh_dim_names=("dp", "cp"))
    for group in (dist.group.WORLD, mesh["cp"], None):
        attention.set_context_parallel_group(group)
        copy.deepcopy(attention)(x, x, x)
    return seen


def mixed_dtypes():
    query = torch.full((2, 4, 8, 4), 1 + 2**-20, device=device())
    seen = []
    attention = DistributedAttention(lambda *qkv: (seen.extend(qkv), qkv[0])[1], dist.group.WORLD)
    same = torch.equal(attention(query, query, query.bfloat16()), query)
    return same, [x.dtype for x in seen]


def all_to_alls():
    from npu_adapter import emulator

    x = torch.ones(2, 4, 8, 4, device=device(), requires_grad=True)
    emulator.reset_usage()
    output = DistributedAttention(plain_attention, dist.group.WORLD)(x, x, x)
    forward = emulator.usage().collectives
    output.sum().backward()
    return [
        {kind: t.calls for kind, t in c.items()} for c in (forward, emulator.usage().collectives)
    ]


def everything():
    results = {name: ours_and_exact(**case) for name, case in CASES.items()}
    checks = [refusals, switching_groups, mixed_dtypes, *[all_to_alls] * (not has_npu())]
    return results | {check.__name__: check() for check in checks}


@pytest.fixture(scope="module")
def ranks():
    compared_with("plain float64 torch")
    return on_npu(everything, world=RANKS)


@pytest.mark.parametrize("case", CASES)
def test_output_and_gradients_match_one_rank(case, ranks):
    for results in ranks:
        torch.testing.assert_close(*results[case], atol=2e-5, rtol=1e-5)


def test_bad_input_is_refused_on_every_rank(ranks):
    for results in ranks:
        for words, error in results["refusals"].items():
            assert error.startswith("UnsupportedError") and words in error


def test_the_group_can_be_changed_and_the_module_copied(ranks):
    assert ranks[0]["switching_groups"] == [(2, 16, 2, 4), (2, 8, 4, 4), (2, 4, 8, 4)]


def test_inputs_of_mixed_dtypes_arrive_as_they_left(ranks):
    assert ranks[0]["mixed_dtypes"] == (True, [torch.float32, torch.float32, torch.bfloat16])


@pytest.mark.skipif(has_npu(), reason="only the emulator counts collectives")
def test_two_all_to_alls_each_way(ranks):
    assert ranks[0]["all_to_alls"] == [{"all_to_all": 2}, {"all_to_all": 4}]


def test_without_a_group_it_passes_through_on_any_device():
    x = torch.randn(1, 2, 4, 4)
    attention = DistributedAttention(functional.scaled_dot_product_attention)
    expected = functional.scaled_dot_product_attention(x, x, x, is_causal=True)
    assert torch.equal(attention(x, x, x, is_causal=True), expected)


def test_importing_the_package_loads_neither_torch_nor_megatron():
    code = "import sys, npu_adapter.parallel; print({'torch', 'megatron'} & set(sys.modules))"
    command = [sys.executable, "-c", code]
    output = subprocess.check_output(command, cwd=ROOT, env=clean_env(NPU_ADAPTER="0"), timeout=60)
    assert output.strip() == b"set()"
