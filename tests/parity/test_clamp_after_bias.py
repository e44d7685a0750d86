"""Reference: stock Megatron's unfused activation, and transformers' gpt-oss in float64 and bf16."""

import types

import pytest
import torch

from tests.support.differential import Case, faults
from tests.support.kernels import BF16, distance, leaf, sample, with_gradients
from tests.support.moe import operators_of
from tests.support.rank import device, on_npu_side
from tests.support.ranks import compared_with, on_npu, on_reference

pytestmark = pytest.mark.megatron(since="0.15")

CASES = [(rows, offset, limit) for rows in (0, 12) for offset, limit in [(1.0, 1.5), (0.0, None)]]


def activations(is_fused):
    from megatron.core.fusions import fused_bias_geglu as fusion

    def run(rows, offset, limit):
        torch.manual_seed(0)
        x, bias, weights = leaves = [leaf(sample(*s)) for s in [(rows, 16), (16,), (rows, 1)]]
        if is_fused:
            y = fusion.weighted_bias_quick_geglu_impl(x, bias, weights, False, offset, limit)
            return with_gradients(y, *leaves)
        gate, linear = (x + bias).chunk(2, -1)
        if limit:
            gate, linear = gate.clamp(max=limit), linear.clamp(-limit, limit)
        return with_gradients(fusion.quick_gelu(gate) * (linear + offset) * weights, *leaves)

    return [run(*case) for case in CASES if case[0] or on_npu_side()]


def with_each_patch_off():
    import npu_adapter

    found = [operators_of(activations, True)]
    npu_adapter.undo("swiglu")
    found.append(operators_of(activations, True))
    npu_adapter.undo("clamp_after_bias")
    return *found, activations(True)


@pytest.mark.feature("Clamped quick GEGLU")
def test_sequential_experts_train_as_with_the_unfused_activation():
    both = {"activation_func": "quick_gelu", "activation_func_clamp_value": 0.5}
    both |= {"glu_linear_offset": 1.0, "add_bias_linear": True}
    both |= {"moe_shared_expert_intermediate_size": None}
    ours = {"bias_activation_fusion": True, "moe_grouped_gemm": False}
    assert not any(faults([Case(model="moe", both=both, ours=ours)]))


def test_the_fused_activation_equals_the_unfused():
    (ours, operators), (plain, others), stock_fused = on_npu(with_each_patch_off)[0]
    clamped, unclamped = on_reference(activations, False)[0]
    assert "npu::npu_swiglu_backward" in operators - others
    for *empty, a, b in (ours, plain):
        assert [list(y.shape) for y, *_ in empty] == [[0, 8]] * 2
        assert distance([*a, *b], [*clamped, *unclamped]) < 1e-5
    assert distance(stock_fused[2], clamped) > 0.1


def errors_in_bf16(spread):
    """An expert from its first bias to its second, without the matmuls."""
    from transformers.models.gpt_oss.modeling_gpt_oss import GptOssExperts

    from npu_adapter.ops.expert_bias import add_expert_bias
    from npu_adapter.ops.quick_geglu import quick_geglu

    counts = [700, 0, 3, 2048]

    def ours(x, first, second, weights):
        y = quick_geglu(add_expert_bias(x, first.unbind(), counts), weights, 1.0, 7.0)
        return add_expert_bias(y, second.unbind(), counts, weights)

    def theirs(x, first, second, weights):
        experts, outputs = types.SimpleNamespace(alpha=1.702, limit=7.0), []
        for rows, a, b in zip(x.split(counts), first, second, strict=True):
            # Rounded as bf16 is, so that all clamp the same numbers.
            rows = rows + a + ((rows + a).to(BF16) - (rows + a)).detach()
            interleaved = torch.stack(rows.chunk(2, -1), -1).flatten(1)
            outputs.append(GptOssExperts._apply_gate(experts, interleaved) + b)
        return torch.cat(outputs) * weights

    torch.manual_seed(0)
    inputs = [spread * torch.randn(sum(counts), 128), torch.randn(4, 128), torch.randn(4, 64)]
    inputs = [t.to(BF16) for t in (*inputs, torch.rand(sum(counts), 1))]

    def results(function, *place):
        leaves = [tensor.to(*place, copy=True).requires_grad_() for tensor in inputs]
        return [t.cpu().double() for t in with_gradients(function(*leaves), *leaves)]

    found = results(ours, device()), results(theirs, "cpu"), results(theirs, torch.float64)
    return [float((a - c).norm() / (b - c).norm()) for a, b, c in zip(*found, strict=True)]


def errors_at_each_spread():
    return [ratio for spread in (0.1, 1, 6) for ratio in errors_in_bf16(spread)]


def test_bf16_is_as_exact_as_in_transformers():
    pytest.importorskip("transformers", "5.27")
    compared_with("transformers' torch implementations")
    (ratios,) = on_npu(errors_at_each_spread)
    assert all(ratio <= 1.5 for ratio in ratios), ratios
