"""Reference: float64 torch, and stock Megatron with one matmul for each expert."""

import pytest
import torch

from tests.support.errors import error_of
from tests.support.gpt import Trainer, train
from tests.support.moe import moe_job, operators_of, stock_run
from tests.support.rank import device, megatron_release
from tests.support.ranks import compared_with, on_npu

KERNEL = "npu::npu_grouped_matmul"
COUNTS = [(3, 5, 2), (0, 4, 0, 6), (0, 0), (7,), (1,) * 129]
BF16, FP32 = torch.bfloat16, torch.float32


def differences_from_float64():
    from npu_adapter.ops.grouped_matmul import grouped_matmul

    def run(multiply, x, weights, upstream):
        x, weights = x.clone().requires_grad_(), weights.clone().requires_grad_()
        y = multiply(x, weights)
        y.backward(upstream.to(y))
        return [tensor.detach().cpu().double() for tensor in (y, x.grad, weights.grad)]

    def plain(x, weights):
        return torch.cat([rows @ w.T for rows, w in zip(x.split(counts), weights, strict=True)])

    forms = {
        "list": lambda x, weights: grouped_matmul(x, [w.T for w in weights], counts),
        "stacked": lambda x, weights: grouped_matmul(x, weights.mT.contiguous(), counts),
    }
    worst = {}
    for counts in COUNTS:
        # Small integers, whose products and sums are exact in every dtype.
        shapes = (sum(counts), 8), (len(counts), 6, 8), (sum(counts), 6)
        x, weights, upstream = (torch.randint(-3, 4, shape).double() for shape in shapes)
        exact = run(plain, x, weights, upstream)
        for form, multiply in forms.items():
            for dtypes in (FP32, FP32), (BF16, BF16), (BF16, FP32), (FP32, BF16):
                operands = x.to(dtypes[0]).to(device()), weights.to(dtypes[1]).to(device())
                ours = run(multiply, *operands, upstream.float())
                worst[counts, form, dtypes] = all(map(torch.equal, ours, exact))
    return worst


def test_values_and_gradients_are_exact_also_for_idle_experts():
    compared_with("plain float64 torch")
    (results,) = on_npu(differences_from_float64)
    assert [case for case, equal in results.items() if not equal] == []
    assert len(results) == 8 * len(COUNTS)


IDLE = {"num_moe_experts": 64}
SHARED = {"moe_shared_expert_intermediate_size": 16}


@pytest.mark.parametrize(("model", "ep"), [({}, 1), (SHARED, 2), (IDLE, 2)], ids=str)
def test_a_bf16_step_under_the_local_spec_matches_stock_experts(model, ep):
    """One step, because from then on rounding sends single tokens to other experts."""
    job = moe_job(BF16, moe_grouped_gemm=True, expert_model_parallel_size=ep, **model).but(steps=1)
    ours, operators = on_npu(operators_of, train, job, world=ep)[0]
    stock = {name: values[:1] for name, values in stock_run(BF16, **model).items()}
    assert KERNEL in operators
    torch.testing.assert_close(ours, stock, rtol=0.02, atol=0)


@pytest.mark.megatron(since="0.16")
@pytest.mark.parametrize(("model", "tp", "ep"), [(SHARED, 1, 2), (IDLE, 1, 2), ({}, 2, 1)], ids=str)
def test_fp32_training_under_the_te_spec_matches_stock_experts(model, tp, ep):
    layout = {"expert_model_parallel_size": ep, "sequence_parallel": tp > 1}
    job = moe_job(FP32, "te", moe_grouped_gemm=True, **layout, **model).but(tp=tp)
    ours, operators = on_npu(operators_of, train, job, world=tp * ep)[0]
    assert KERNEL in operators
    torch.testing.assert_close(ours, stock_run(**model), rtol=0, atol=1e-4)


def experts_with_biases():
    """Stock Megatron's experts cannot run with biases, so the reference is written out."""
    job = moe_job(
        FP32, "te", moe_grouped_gemm=True, add_bias_linear=True, bias_dropout_fusion=False
    )
    experts, counts = Trainer(job).gpt.decoder.layers[0].mlp.experts, [3, 0, 4, 1]
    x, probs = torch.randn(8, 32), torch.rand(8)
    y = experts(x.to(device()), torch.tensor(counts), probs.to(device()))[0]
    weights = dict(experts.named_parameters())
    exact = {name: w.detach().cpu().double().requires_grad_() for name, w in weights.items()}

    def linear(name, index, rows):
        return rows @ exact[f"{name}.weight{index}"].T + exact[f"{name}.bias{index}"]

    parts = []
    for index, rows in enumerate(x.double().split(counts)):
        gate, up = linear("linear_fc1", index, rows).chunk(2, -1)
        parts.append(linear("linear_fc2", index, torch.nn.functional.silu(gate) * up))
    expected = torch.cat(parts) * probs[:, None]
    expected.square().sum().backward()
    y.square().sum().backward()
    ours = {"y": y, **{name: weight.main_grad for name, weight in weights.items()}}
    return ours, {"y": expected, **{name: weight.grad for name, weight in exact.items()}}


@pytest.mark.megatron(since="0.16")
def test_biases_match_float64():
    ours, exact = on_npu(experts_with_biases)[0]
    torch.testing.assert_close(ours, exact, check_dtype=False, rtol=1e-5, atol=1e-5)


def save_then_go_on(job, folder):
    trainer = Trainer(job)
    trainer.run(1)
    trainer.save(folder)
    return trainer.run(2)


def load_then_go_on(job, folder):
    trainer = Trainer(job)
    trainer.load(folder)
    return trainer.run(2)


@pytest.mark.megatron(since="0.16")
@pytest.mark.deterministic
def test_grouped_experts_resume_exactly(tmp_path):
    grouped = moe_job(FP32, "te", moe_grouped_gemm=True, expert_model_parallel_size=2)
    straight = on_npu(save_then_go_on, grouped, tmp_path, world=2)[0]
    assert on_npu(load_then_go_on, grouped, tmp_path, world=2)[0] == straight


def train_grouped():
    job = moe_job(BF16, moe_grouped_gemm=True).but(steps=1)
    return megatron_release(), *operators_of(error_of, train, job)


def test_off_it_is_refused_or_silently_ungrouped():
    release, error, operators = on_npu(train_grouped, disable=["grouped_matmul"])[0]
    assert KERNEL not in operators
    assert ("DISABLE=grouped_matmul" in (error or "")) == (release <= (0, 16))
