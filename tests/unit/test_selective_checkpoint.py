"""The policy keeps attention and every kind of matmul, and recomputes the rest."""

import collections
import functools

import pytest
import torch
from torch.nn import functional
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.checkpoint import checkpoint, noop_context_fn

from npu_adapter.parallel import selective_checkpoint_context
from tests.support.rank import device
from tests.support.ranks import on_npu

COSTLY = ["mm", "addmm", "bmm", "npu_fusion_attention", "npu_fusion_attention_v3"]


class Counting(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.calls = collections.Counter()

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        self.calls[op.overloadpacket.__name__] += 1
        return op(*args, **(kwargs or {}))


def block(x, weight, attention_dropout):
    import torch_npu

    x = functional.linear(x, weight).sin()
    x = functional.linear(x, weight, weight[0]).sin()
    x = functional.scaled_dot_product_attention(x, x, x, is_causal=True)
    x = torch_npu.npu_fusion_attention(x, x, x, 2, "BNSD", keep_prob=1 - attention_dropout)[0]
    return functional.dropout(x @ x.mT, 0.5).sin()


def run(context_fn, attention_dropout):
    torch.manual_seed(0)
    shapes = (2, 2, 8, 16), (16, 16)
    inputs = [torch.randn(shape).to(device()).requires_grad_() for shape in shapes]
    function = block
    if context_fn:
        function = functools.partial(checkpoint, block, use_reentrant=False, context_fn=context_fn)
    with Counting() as counted:
        grads = torch.autograd.grad(function(*inputs, attention_dropout).sum(), inputs)
    return grads, counted.calls


def runs(attention_dropout):
    contexts = None, noop_context_fn, selective_checkpoint_context
    return [run(context_fn, attention_dropout) for context_fn in contexts]


@pytest.mark.parametrize("attention_dropout", [0.0, 0.25])
@pytest.mark.deterministic
def test_gradients_are_unchanged_and_only_cheap_operators_run_again(attention_dropout):
    (expected, plain), (_, full), (grads, selective) = on_npu(runs, attention_dropout)[0]
    torch.testing.assert_close(grads, expected, atol=0, rtol=0)
    for name in set(COSTLY) - ({"npu_fusion_attention"} if attention_dropout else set()):
        assert 0 < plain[name] == selective[name] < full[name], name
    assert selective["sin"] > plain["sin"]
