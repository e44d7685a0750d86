"""Reference: stock Megatron's SwiGLU."""

import itertools

import pytest
import torch

from tests.support.errors import error_of
from tests.support.gpt import Job, start_megatron, train, transformer_config
from tests.support.kernels import (
    BF16,
    F32,
    TOLERANCE,
    distance,
    leaf,
    sample,
    traced_training,
    with_gradients,
)
from tests.support.moe import moe_job, operators_of, stock_run
from tests.support.rank import device, on_npu_side
from tests.support.ranks import on_npu, on_reference
from tests.support.runs import assert_same_run

KERNEL = "npu::npu_swiglu"
CASES = list(itertools.product(["plain", "strided", "bias", "weights"], TOLERANCE, TOLERANCE))


def run_case(kind, dtype, other_dtype):
    from megatron.core.fusions import fused_bias_swiglu as fusion

    torch.manual_seed(0)
    x = leaf(sample(6, 2, 16), dtype)
    if kind == "bias":
        bias = leaf(sample(16), other_dtype)
        return with_gradients(fusion.bias_swiglu_impl(x, bias), x, bias)
    if kind == "weights":
        weights = leaf(sample(12, 1), other_dtype)
        return with_gradients(fusion.weighted_bias_swiglu_impl(x, None, weights), x, weights)
    return with_gradients(fusion.bias_swiglu_impl(x[..., 4:] if kind == "strided" else x, None), x)


def every_case():
    return {case: operators_of(run_case, *case) for case in CASES}


@pytest.fixture(scope="module")
def both_sides():
    return on_npu(every_case)[0], on_reference(every_case)[0]


@pytest.mark.parametrize("case", CASES, ids=str)
def test_values_and_gradients_match_stock_in_single_and_mixed_dtypes(both_sides, case):
    (ours, operators), (stock, _) = (side[case] for side in both_sides)
    assert [t.dtype for t in ours] == [t.dtype for t in stock]
    assert distance(ours, stock) < TOLERANCE[BF16 if BF16 in case else F32]
    assert {KERNEL, f"{KERNEL}_backward"} <= operators
    assert ("npu::npu_moe_token_unpermute_grad" in operators) == ("weights" in case)


def with_odd_weights():
    """Strided float64 weights with a zero among them, and each input frozen in turn."""
    from megatron.core.fusions.fused_bias_swiglu import weighted_bias_swiglu_impl

    found = []
    for trained in (0, 1), (0,), (1,):
        torch.manual_seed(0)
        inputs = sample(12, 16), sample(12, 2).double().index_fill(0, torch.tensor(3), 0)
        x, weights = (t.to(device()).requires_grad_(i in trained) for i, t in enumerate(inputs))
        y = weighted_bias_swiglu_impl(x, None, weights[:, :1])
        found += with_gradients(y, *((x, weights)[i] for i in trained))
    return found


def test_zero_strided_and_frozen_weights_get_stock_megatrons_gradients():
    ours, stock = (side(with_odd_weights)[0] for side in (on_npu, on_reference))
    assert [t.dtype for t in ours] == [t.dtype for t in stock]
    assert distance(ours, stock) < TOLERANCE[F32]


def edges():
    from megatron.core.fusions.fused_bias_swiglu import weighted_bias_swiglu_impl

    from npu_adapter.ops.fallback import fallbacks
    from npu_adapter.ops.swiglu import swiglu

    x, weights = leaf(sample(0, 16)), leaf(sample(0, 1))
    empty = with_gradients(weighted_bias_swiglu_impl(x, None, weights), x, weights)
    quiet = not fallbacks
    values = sample(3, 16)
    on_host = [swiglu(values, values[0], values[:, :1]) for _ in range(2)]
    error = distance(on_host[:1], [swiglu(leaf(values), leaf(values[0]), leaf(values[:, :1]))])
    return [t.shape for t in empty], quiet, error, error_of(swiglu, leaf(sample(2, 3)))


def test_no_tokens_is_routine_and_a_fallback_is_logged_once():
    results = on_npu(edges)
    shapes, quiet, error, odd = results[0]
    assert shapes == [(0, 8), (0, 16), (0, 1)]
    assert quiet
    assert error < 1e-5
    assert results.output.count("instead of npu_swiglu: the input is on cpu") == 1
    assert "even last dimension" in odd


def mlps(variants):
    from megatron.core import tensor_parallel
    from megatron.core.transformer.mlp import MLP, MLPSubmodules

    start_megatron()
    linears = MLPSubmodules(
        linear_fc1=tensor_parallel.ColumnParallelLinear,
        linear_fc2=tensor_parallel.RowParallelLinear,
    )
    results = []
    for settings in variants:
        config = transformer_config(Job())
        vars(config).update(settings)  # Later releases validate clamping for experts only.
        mlp = MLP(config, linears).to(device())
        torch.manual_seed(0)
        for weight in mlp.parameters():
            weight.data.copy_(sample(*weight.shape) / 4)
        x = leaf(sample(5, 2, 32))
        (y, _), operators = operators_of(mlp, x)
        assert mlp.config is config and not config.bias_activation_fusion
        results.append((with_gradients(y, x), on_npu_side() and KERNEL in operators))
    return results


@pytest.mark.megatron(since="0.15")
def test_other_gated_activations_keep_their_meaning():
    variants = [
        {"add_bias_linear": True},
        {"activation_func_clamp_value": 0.5},
        {"glu_linear_offset": 1.0},
        {"activation_func": torch.nn.functional.relu},
    ]
    ours, stock = on_npu(mlps, variants)[0], on_reference(mlps, variants)[0]
    assert [fused for _, fused in ours] == [True, False, False, False]
    assert all(distance(a[0], b[0]) < 1e-5 for a, b in zip(ours, stock, strict=True))


@pytest.mark.parametrize("flag", [False, True])
def test_training_calls_the_kernel_whatever_the_flag_and_matches_stock(flag):
    job = Job(steps=2, config={"bias_activation_fusion": flag})
    ours, operators = on_npu(traced_training, job)[0]
    assert KERNEL in operators and "aten::silu" not in operators
    assert_same_run(ours, on_reference(train, job)[0], relative=True)


@pytest.mark.parametrize(("dtype", "grouped"), [(F32, False), (BF16, True)], ids=str)
def test_experts_and_overlapped_shared_experts_call_it(dtype, grouped):
    # Every expert gets every token: one that gets none would show up as aten::silu.
    shared = {"moe_shared_expert_intermediate_size": 16, "moe_router_topk": 4}
    job = moe_job(dtype, moe_shared_expert_overlap=True, moe_grouped_gemm=grouped, **shared)
    ours, operators = on_npu(traced_training, job)[0]
    assert KERNEL in operators and "aten::silu" not in operators
    assert_same_run(ours, stock_run(dtype, **shared), 1e-4 if dtype == F32 else 2e-2, relative=True)


@pytest.mark.megatron(since="0.13")
def test_off_the_te_spec_runs_it_op_by_op_to_the_same_losses():
    job = moe_job(spec="te", moe_grouped_gemm=True)
    (on, with_patch), (off, without) = (
        on_npu(traced_training, job, disable=names)[0] for names in ([], ["swiglu"])
    )
    assert KERNEL in with_patch and "aten::silu" not in with_patch
    assert KERNEL not in without and "aten::silu" in without
    assert_same_run(on, off, relative=True)
