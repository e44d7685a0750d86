"""Reference: transformers' loss, experts and attention, in float64 and in bf16.

Against float64, each bf16 result and gradient is at most 1.5 times as far off as transformers' own.
"""

import itertools
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch.nn import functional

from tests.support.context_parallel import zigzag_rows
from tests.support.kernels import BF16, F32
from tests.support.rank import device
from tests.support.ranks import compared_with, has_npu, on_npu

#: The spread of the logits, the lead of the target's, and how many others are given that lead too.
LOSSES = {
    "untrained": (0.1, 0, 0),
    "usual": (3, 0, 0),
    "often right": (3, 12, 0),
    "sure": (3, 20, 0),
    "sure and wrong": (10, 0, 0),
    "torn between two": (0.3, 14, 1),
    "torn between four": (0.3, 14, 3),
    "torn between twenty": (0.3, 14, 19),
}
#: The numbers of labels in a batch. bf16 holds the first reciprocal, and rounds the others badly.
LABELS = 128, 127.51, 1047


def ratios(ours, theirs, exact):
    def error(found, wanted):
        return float((found.detach().cpu() - wanted.detach()).norm())

    return [error(a, c) / error(b, c) for a, b, c in zip(ours, theirs, exact, strict=True)]


def of_loss(spread, lead, rivals, labels, shape=(128, 4096)):
    from npu_adapter.ops.cross_entropy import cross_entropy

    torch.manual_seed(0)
    logits, favourites = torch.randn(shape) * spread, torch.rand(shape).topk(1 + rivals)[1]
    logits = logits.scatter_add(1, favourites, torch.full(favourites.shape, 1.0 * lead)).to(BF16)
    target, ranks, rank = favourites[:, 0], dist.get_world_size(), dist.get_rank()

    own = logits.chunk(ranks, 1)[rank].to(device(), copy=True).requires_grad_()
    losses = cross_entropy(own, target.to(device()), dist.group.WORLD)
    ours = losses, *torch.autograd.grad(losses.sum() / labels, own)

    def on_host(dtype, wide):
        x = logits.to(dtype, copy=True).requires_grad_()
        each = functional.cross_entropy(x.to(wide), target, reduction="none")
        return each, torch.autograd.grad(each.sum() / labels, x)[0].chunk(ranks, 1)[rank]

    theirs = on_host(BF16, F32)
    if ranks == 1:  # transformers returns only the sum, and is slow to import.
        from transformers.loss.loss_utils import ForCausalLMLoss

        total = ForCausalLMLoss(
            logits.requires_grad_(), None, shape[1], labels, shift_labels=target
        )
        assert torch.equal(*torch.autograd.grad(total, logits), theirs[1])
    return ratios(ours, theirs, on_host(torch.float64, torch.float64))


def of_experts(weights_dtype, temperature):
    """Qwen3 hands its experts bf16 routing weights, and DeepSeek-V3 fp32 ones."""
    from transformers import DeepseekV3Config
    from transformers.models.deepseek_v3.modeling_deepseek_v3 import DeepseekV3Experts

    from npu_adapter.ops import token_permute
    from npu_adapter.ops.grouped_matmul import grouped_matmul
    from npu_adapter.ops.swiglu import swiglu

    torch.manual_seed(0)
    config = DeepseekV3Config(hidden_size=64, moe_intermediate_size=96, n_routed_experts=8)
    config._experts_implementation = "eager"
    experts = DeepseekV3Experts(config)
    scores, chosen = (torch.randn(256, 8) / temperature).topk(2)
    x, upstream = torch.randn(2, 256, 64).to(BF16)
    first, second = (torch.randn_like(weight).to(BF16) / 8 for weight in experts.parameters())
    inputs = x, scores.softmax(-1).to(weights_dtype), first, second

    def theirs(x, weights, first, second):
        parameters = {"gate_up_proj": first, "down_proj": second}
        return torch.func.functional_call(experts, parameters, (x, chosen, weights))

    def ours(x, weights, first, second):
        routes = functional.one_hot(chosen).sum(1).bool()
        probs = weights.new_zeros(routes.shape).scatter(1, chosen.to(device()), weights)
        rows, probs, slots = token_permute.permute(x, routes.to(device()), probs)
        counts = routes.sum(0).tolist()
        hidden = swiglu(grouped_matmul(rows, first.mT, counts), None, probs[:, None])
        return token_permute.unpermute(grouped_matmul(hidden, second.mT, counts), slots)

    def run(function, *to):
        leaves = [t.to(*to, copy=True).requires_grad_() for t in inputs]
        y = function(*leaves)
        return y, *torch.autograd.grad(y, leaves, upstream.to(y))

    return ratios(run(ours, device()), run(theirs, "cpu"), run(theirs, torch.float64))


def of_ring(common, causal):
    """transformers' default attention is torch's. Also returns the forward pass's launches."""
    from npu_adapter import emulator
    from npu_adapter.ops import guard
    from npu_adapter.ops.attention import Options
    from npu_adapter.parallel.context.ring import ring_attention

    torch.manual_seed(0)
    *inputs, upstream = torch.randn(4, 128, 1, 2, 32)
    inputs[2] += common * torch.randn(32)
    inputs, upstream = [x.to(BF16) for x in inputs], upstream.to(BF16)
    rows = zigzag_rows([128], dist.get_world_size(), dist.get_rank())

    def theirs(dtype):
        leaves = [x.to(dtype, copy=True).requires_grad_() for x in inputs]
        by_head = (x.permute(1, 2, 0, 3) for x in leaves)
        y = functional.scaled_dot_product_attention(*by_head, is_causal=causal).permute(2, 0, 1, 3)
        return [x[rows] for x in (y, *torch.autograd.grad(y, leaves, upstream.to(y)))]

    leaves = [x[rows].to(device()).requires_grad_() for x in inputs]
    call = *leaves, Options(32**-0.5, causal=causal), dist.group.WORLD
    y = ring_attention(*call)
    ours = y, *torch.autograd.grad(y, leaves, upstream[rows].to(y))
    launches = None
    if not has_npu():
        with guard.paused():
            emulator.reset_usage()
            ring_attention(*call)
        launches = emulator.usage().launches
    return ratios(ours, theirs(BF16), theirs(torch.float64)), launches


def differences_from_fp32_merges():
    from npu_adapter.ops.attention import Options, Packing
    from npu_adapter.parallel.context import ring

    torch.manual_seed(dist.get_rank())
    mask = (torch.rand(1, 1, 16, 32) < 0.9).to(device())
    cases = {
        "causal": Options(0.2, causal=True),
        "both ways": Options(0.2),
        "padded pack": Options(0.2, causal=True, packing=Packing((8, 32), (8, 32), *[(1, 19)] * 2)),
        "mask": Options(0.2, mask=mask),
        "window": Options(0.2, causal=True, window=(13, 0)),
        "sink": Options(0.2, causal=True, sink=torch.ones(2, device=device())),
    }
    different = []
    for name, options in cases.items():
        inputs = torch.randn(3, 16, *[1] * (not options.packing), 2, 16).to(device(), BF16)
        found = ring.ring_attention(*inputs, options, dist.group.WORLD)
        with mock.patch.object(ring._Ring, "merges_once", False):
            wanted = ring.ring_attention(*inputs, options, dist.group.WORLD)
        different += [name] * (not torch.equal(found, wanted))
    return different


def everything():
    found = {
        "loss": {(n, k): of_loss(*LOSSES[n], k) for n, k in itertools.product(LOSSES, LABELS)},
    }
    if dist.get_world_size() == 1:
        found["loss"]["Qwen3's vocabulary"] = of_loss(*LOSSES["often right"], 1047, (32, 151936))
        cases = itertools.product((BF16, F32), (1, 0.1))
        return found | {"experts": {case: of_experts(*case) for case in cases}}
    found["different"] = differences_from_fp32_merges()
    cases = itertools.product((0, 3), (False, True))
    return found | {"ring": {case: of_ring(*case) for case in cases}}


@pytest.fixture(scope="module")
def alone():
    compared_with("transformers, in float64 and bf16")
    return on_npu(everything)[0]


@pytest.fixture(scope="module")
def pair():
    return on_npu(everything, world=2)


def too_far(found):
    return {case: each for case, each in found.items() if not max(each) <= 1.5}


def test_the_loss_and_its_gradient(alone, pair):
    for found in alone, *pair:
        assert not too_far(found["loss"])


def test_experts_with_routing_weights_and_all_their_gradients(alone):
    assert not too_far(alone["experts"])


def test_a_ring_of_two_loses_nothing_by_merging_in_bf16(pair):
    for found in pair:
        assert not found["different"]
        assert not too_far({case: each[0] for case, each in found["ring"].items()})


@pytest.mark.skipif(has_npu(), reason="only the emulator counts")
def test_that_merge_is_one_launch(pair):
    launches = pair[0]["ring"][0, False][1]
    assert launches["npu_ring_attention_update"] == 1
    assert not launches["copy_"], launches
