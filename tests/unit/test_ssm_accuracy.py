"""Reference: transformers' torch code, in float64 and in bf16.

Against float64, each bf16 result and gradient is at most 1.5 times as far off as transformers' own.
"""

import itertools

import pytest
import torch
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from tests.support.kernels import BF16
from tests.support.rank import device
from tests.support.ranks import compared_with, on_npu

CASES = {
    "usual": {},
    "hardly any decay": {"decay": 1e-4},
    "all is forgotten at once": {"decay": 8},
    "steep and flat decays in turn": {"decay": 1e-2, "steep": True},
    "one token repeated": {"decay": 1e-3, "repeated": True},
    "packed": {"bounds": [0, 1, 3, 128, 130, 397, 600]},
    "Qwen3-Next's keys": {"size": 128},
}
LONG_CASES = {
    "32k": {"tokens": 32768, "size": 16, "decay": 1e-4},
    "32k, packed and steep": {
        "tokens": 32768,
        "size": 16,
        "steep": True,
        "bounds": [0, 4095, 4097, 12000, 20001, 32768],
    },
    "Qwen3-Next's keys": {"tokens": 8192, "size": 128, "decay": 1e-4},
}


class InFloat64(TorchFunctionMode):
    """Where transformers asks for float32, it gets float64."""

    def __torch_function__(self, function, types, args=(), kwargs=None):
        function = torch.Tensor.double if function is torch.Tensor.float else function
        return function(*(torch.float64 if a is torch.float32 else a for a in args), **kwargs or {})


def step_sizes(tokens, decay, steep):
    sizes = torch.rand(1, tokens, 2) * decay
    if steep:
        sizes[:, ::37] = 300
    return sizes


def delta_rule(tokens, size, decay, steep, repeated, bounds):
    from transformers.models.qwen3_next.modeling_qwen3_next import torch_chunk_gated_delta_rule

    from npu_adapter.ops.ssm.gated_delta_rule import chunk_gated_delta_rule

    q, k = torch.randn(2, 1, tokens, 1, size).to(BF16)
    v, beta = torch.randn(1, tokens, 2, size).to(BF16), torch.rand(1, tokens, 2).to(BF16)
    k = k[:, :1].expand_as(k) if repeated else k
    inputs = {"q": q, "k": k, "v": v, "g": -step_sizes(tokens, decay, steep), "beta": beta}

    def ours(*inputs):
        return chunk_gated_delta_rule(*inputs, use_qk_l2norm_in_kernel=True, cu_seqlens=bounds)[0]

    def theirs(*inputs):
        """In pieces, since its backward is quadratic in the length. The state is not rounded."""
        state, outputs = None, []
        for pieces in zip(*(tensor.split(512, 1) for tensor in inputs), strict=True):
            output, state = torch_chunk_gated_delta_rule(*pieces, 64, state, True, True)
            outputs.append(output)
        return torch.cat(outputs, 1)

    return inputs, ours, theirs


def mamba_scan(tokens, size, decay, steep, repeated, bounds):
    from transformers.models.mamba2.modeling_mamba2 import mamba2_chunk_scan

    from npu_adapter.ops.ssm.mamba_scan import mamba_chunk_scan_combined
    from npu_adapter.ops.ssm.packed import sequence_numbers

    x, z = torch.randn(2, 1, tokens, 2, size).to(BF16)
    B, C = torch.randn(2, 1, tokens, 1, size).to(BF16)
    B, dt = B[:, :1].expand_as(B) if repeated else B, step_sizes(tokens, decay, steep).to(BF16)
    inputs = {"x": x, "dt": dt, "B": B, "C": C, "z": z, "D": torch.randn(2).to(BF16)}

    def ours(x, dt, B, C, z, D):
        seq_idx = bounds and sequence_numbers(bounds, tokens, x.device)
        A = -torch.ones(2, device=x.device)
        return mamba_chunk_scan_combined(x, dt, A, B, C, 128, D, z, seq_idx=seq_idx)

    def theirs(x, dt, B, C, z, D):
        y = mamba2_chunk_scan(x, dt, -torch.ones(2), B, C, 64, D)
        return (y * functional.silu(z.float())).to(x.dtype)

    return inputs, ours, theirs


def convolution(tokens, size, decay, steep, repeated, bounds):
    from transformers.models.qwen3_next.modeling_qwen3_next import causal_conv1d_fn

    from npu_adapter.ops.ssm.convolution import causal_conv1d

    shapes = {"x": (1, tokens, size), "weight": (size, 4), "bias": (size,)}

    def ours(*inputs):
        return causal_conv1d(*inputs, activation="silu", cu_seqlens=bounds)[0]

    def theirs(x, *filters):
        return causal_conv1d_fn(x.mT, *filters, activation="silu").mT

    return {name: torch.randn(shape).to(BF16) for name, shape in shapes.items()}, ours, theirs


def errors(kernel, tokens=600, size=32, decay=0.1, steep=False, repeated=False, bounds=None):
    torch.manual_seed(0)
    inputs, ours, theirs = kernel(tokens, size, decay, steep, repeated, bounds)

    def each_alone(*inputs):
        pieces = map(slice, *zip(*itertools.pairwise(bounds or [0, tokens]), strict=True))
        rows = [theirs(*(t[:, own] if t.dim() > 2 else t for t in inputs)) for own in pieces]
        return torch.cat(rows, 1)

    def results(function, *place):
        leaves = [tensor.to(*place, copy=True).requires_grad_() for tensor in inputs.values()]
        output = function(*leaves)
        grad = torch.randn(output.shape, generator=torch.Generator().manual_seed(1)).to(BF16)
        found = output, *torch.autograd.grad(output, leaves, grad.to(output))
        return [tensor.detach().cpu().double() for tensor in found]

    exact = results(in_float64(each_alone), torch.float64)
    found = zip(results(ours, device()), results(each_alone, "cpu"), exact, strict=True)
    return {
        name: [((t - wanted).norm() / wanted.norm()).item() for t in (a, b)]
        for name, (a, b, wanted) in zip(["the result", *inputs], found, strict=True)
    }


def in_float64(function):
    def call(*inputs):
        with InFloat64():
            return function(*inputs)

    return call


def all_errors(cases):
    torch.set_flush_denormal(True)  # They would slow the host down a hundred times.
    return {
        (kernel.__name__, name, tensor): pair
        for kernel in (delta_rule, mamba_scan, convolution)
        for name, case in cases.items()
        if kernel is not convolution or name in ("usual", "packed", *LONG_CASES)
        if kernel is delta_rule or case.get("size") != 128  # Only its chunks depend on the size.
        for tensor, pair in errors(kernel, **case).items()
    }


@pytest.mark.parametrize(
    "cases", [CASES, pytest.param(LONG_CASES, marks=pytest.mark.slow)], ids=["short", "32k"]
)
def test_bf16_is_as_exact_as_in_transformers(cases):
    pytest.importorskip("transformers", "5.27")
    compared_with("transformers' torch implementations")
    (found,) = on_npu(all_errors, cases)
    assert {case: pair for case, pair in found.items() if not pair[0] <= 1.5 * pair[1]} == {}
