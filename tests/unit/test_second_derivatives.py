"""A second derivative through any of our autograd functions is right, or raises."""

from functools import partial

import pytest
import torch
import torch.distributed as dist
from torch.nn import functional

from tests.support.errors import error_of
from tests.support.kernels import distance, leaf, sample
from tests.support.rank import device
from tests.support.ranks import on_npu


def second_derivative(function, *shape):
    """With a residual, as in a transformer: only then does a missing term raise nothing."""
    torch.manual_seed(dist.get_rank())
    x = leaf(sample(*shape))
    loss = (function(x).sum(-1, keepdim=True) + x).square().sum()
    (gradient,) = torch.autograd.grad(loss, x, create_graph=True)
    return torch.autograd.grad(gradient.square().sum(), x)


def everything():
    from npu_adapter.ops.attention import Options, attention
    from npu_adapter.ops.grouped_matmul import grouped_matmul
    from npu_adapter.ops.masked_softmax import masked_softmax
    from npu_adapter.ops.norm import rms_norm
    from npu_adapter.ops.rope import rotate
    from npu_adapter.ops.swiglu import swiglu
    from npu_adapter.ops.token_permute import permute, permute_by_index, unpermute
    from npu_adapter.parallel.context.ring import ring_attention
    from npu_adapter.parallel.context.ulysses import ulysses_attention

    group, angles = dist.group.WORLD, sample(4, 1, 1, 8).to(device())
    cos, sin = angles.cos(), angles.sin()

    def gated(x):
        return functional.silu(x[..., :4]) * x[..., 4:]

    def turned(x, interleaved):
        if interleaved:
            return torch.stack([-x[..., 1::2], x[..., ::2]], -1).flatten(-2)
        return torch.cat([-x[..., 4:], x[..., :4]], -1)

    def attended(x):
        q = x.permute(1, 2, 0, 3)
        return ((q @ q.mT).softmax(-1) @ q).permute(2, 0, 1, 3)

    routes = torch.ones(8, 2, dtype=torch.bool, device=device())

    def through_experts(x, sort):
        rows, _, row_of_slot = sort(x.view(8, 8))
        return unpermute(rows.square(), row_of_slot).view(x.shape)

    pairs = {
        "RMSNorm": (
            lambda x: rms_norm(x, x[0, 0, 0], 1e-5),
            lambda x: x * (x.square().mean(-1, keepdim=True) + 1e-5).rsqrt() * x[0, 0, 0],
        ),
        "GELU": (functional.gelu, lambda x: x * (1 + (x / 2**0.5).erf()) / 2),
        "unfused attention": (lambda x: attention(x, x, x, Options(1, fused=False)), attended),
        "permutation by index": (
            lambda x: through_experts(x, lambda x: permute_by_index(x, routes, None, 16, 2)),
            lambda x: 2 * x.square(),
        ),
        "SwiGLU": (swiglu, gated),
        "SwiGLU with weights": (
            lambda x: swiglu(x, weights=x[..., :1].sigmoid()),
            lambda x: gated(x) * x[..., :1].sigmoid(),
        ),
        "RoPE": (lambda x: rotate(x, cos, sin), lambda x: x * cos + turned(x, False) * sin),
        "interleaved RoPE": (
            lambda x: rotate(x, cos, sin, True),
            lambda x: x * cos + turned(x, True) * sin,
        ),
        "all-to-all": (
            lambda x: ulysses_attention(x, x, x, lambda q, k, v: q * k + v, group),
            lambda x: x * x + x,
        ),
    }
    errors = {
        name: distance(*(second_derivative(function, 4, 1, 2, 8) for function in pair))
        for name, pair in pairs.items()
    }
    weights = torch.ones(2, 8, 8, device=device())
    mask = torch.zeros(32, 32, dtype=torch.bool, device=device())
    by_map = partial(through_experts, sort=lambda x: permute(x, routes, None))
    return errors, [
        error_of(second_derivative, lambda x: attention(x, x, x, Options(1)), 4, 1, 2, 8),
        error_of(second_derivative, lambda x: masked_softmax(x, mask), 1, 1, 32, 32),
        error_of(second_derivative, by_map, 4, 1, 2, 8),
        error_of(second_derivative, lambda x: grouped_matmul(x, weights, (1, 3)), 4, 8),
        error_of(
            second_derivative, lambda x: ring_attention(x, x, x, Options(1), group), 4, 1, 2, 8
        ),
    ]


@pytest.fixture(scope="module")
def results():
    return on_npu(everything, world=2)[0]


def test_those_that_have_one_match_plain_torch(results):
    assert not {name: error for name, error in results[0].items() if not error < 1e-5}


def test_the_others_raise(results):
    assert all("has no second derivative" in error for error in results[1]), results[1]
