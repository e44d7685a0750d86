"""Reference: stock Megatron's norms, and float64 torch for what those refuse."""

import copy
import itertools

import pytest
import torch

from tests.support.errors import error_of
from tests.support.gpt import Job, Trainer, train, transformer_config
from tests.support.rank import device, megatron_release
from tests.support.ranks import compared_with, on_npu, on_reference
from tests.support.tp_2d import job_2d, train_each

KINDS = ["LayerNorm", "RMSNorm"]
HIDDEN = 32


def build(kind, **config):
    from megatron.core.transformer.torch_norm import WrappedTorchNorm

    config = transformer_config(Job(config={"normalization": kind, **config}))
    return WrappedTorchNorm(config=config, hidden_size=HIDDEN, eps=1e-5)


def values_and_gradients(kind, x_dtype, weight_dtype, shape=(5, 2, HIDDEN), zero_centered=False):
    generator = torch.Generator().manual_seed(0)

    def sample(*size):
        # Every dtype under test holds these numbers exactly.
        return (torch.randn(size, generator=generator) * 16).round() / 16

    norm = build(kind, layernorm_zero_centered_gamma=zero_centered).to(device(), weight_dtype)
    for name, parameter in norm.named_parameters():
        parameter.data.copy_(sample(HIDDEN) - int(zero_centered and name == "weight"))
    x = sample(*shape).to(device(), x_dtype).requires_grad_()
    y = norm(x)
    y.backward(sample(*shape).to(y))
    return {"y": y, "x": x.grad, **{name: p.grad for name, p in norm.named_parameters()}}


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("shape", [(5, 2, HIDDEN), (HIDDEN,), (0, HIDDEN)], ids=str)
def test_fp32_matches_upstream(kind, shape):
    case = kind, torch.float32, torch.float32, shape
    (ours,), (upstream,) = (
        on_npu(values_and_gradients, *case),
        on_reference(values_and_gradients, *case),
    )
    torch.testing.assert_close(ours, upstream)


def many(cases):
    return [values_and_gradients(*case) for case in cases]


@pytest.mark.parametrize("kind", KINDS)
def test_half_mixed_and_zero_centred_match_float64(kind):
    compared_with("plain float64 torch")
    (exact,) = on_reference(values_and_gradients, kind, torch.float64, torch.float64)
    dtypes = [torch.float32, torch.bfloat16, torch.float16]
    cases = list(itertools.product([kind], dtypes, dtypes, [(5, 2, HIDDEN)], [False, True]))
    for (_, x_dtype, weight_dtype, *_), ours in zip(cases, on_npu(many, cases)[0], strict=True):
        assert (ours["y"].dtype, ours["weight"].dtype) == (x_dtype, weight_dtype)
        step = max(torch.finfo(x_dtype).eps, torch.finfo(weight_dtype).eps, 1e-6)
        for name, value in ours.items():
            assert (value - exact[name]).abs().max() <= step * exact[name].abs().max(), name


def norms_of_a_model(llama):
    config = {"sequence_parallel": True, "qk_layernorm": True, "persist_layer_norm": True}
    trainer = Trainer(Job(tp=2, llama=llama, config=config))
    norms = [
        m for m in trainer.gpt.modules() if isinstance(m, torch.nn.LayerNorm | torch.nn.RMSNorm)
    ]
    called = set()
    for norm in norms:
        norm.register_forward_hook(lambda module, *_: called.add(module))
    with torch.autograd.profiler.profile() as profile:
        trainer.train_step()
    return {
        "classes": {f"{type(norm).__module__}.{type(norm).__name__}" for norm in norms},
        "called": len(called),
        "marked": all(p.sequence_parallel for norm in norms for p in norm.parameters()),
        "kernel": any(event.name == "npu::npu_rms_norm" for event in profile.function_events),
    }


@pytest.mark.parametrize("kind", KINDS)
def test_every_norm_of_a_model_is_ours_and_is_called(kind):
    llama = kind == "RMSNorm"
    expected = {f"npu_adapter.mcore.te.norm.{kind}"}
    found = on_npu(norms_of_a_model, llama, world=2)[0]
    assert found == {"classes": expected, "called": 9, "marked": True, "kernel": llama}


def other_ways_to_build():
    from megatron.core.fusions.fused_layer_norm import FusedLayerNorm

    builders = [FusedLayerNorm]
    if megatron_release() >= (0, 13):
        from megatron.core.extensions.transformer_engine import TENorm

        builders.append(TENorm)
    config = transformer_config(Job(config={"layernorm_zero_centered_gamma": True}))
    before = copy.copy(vars(config))
    norms = [builder(config, HIDDEN, eps=1e-3) for builder in builders]
    built = {(type(norm).__name__, norm.eps, norm.weight.sum().item()) for norm in norms}
    return built, vars(config) == before, error_of(build, "BatchNorm")


def test_apex_and_te_norms_follow_the_config_and_leave_it_alone():
    built, unchanged, error = on_npu(other_ways_to_build)[0]
    assert built == {("RMSNorm", 1e-3, 0.0)}
    assert unchanged
    assert "Choose LayerNorm or RMSNorm" in error


def test_an_fp32_residual_stream_trains_in_bf16():
    plain = Job(steps=2)
    job = plain.but(dtype=torch.bfloat16, config={"fp32_residual_connection": True})
    jobs = {
        "local": job.but(tp=2),
        "2D": job_2d(1, 2, job.config, dtype=job.dtype, steps=job.steps),
    }
    if on_npu(megatron_release)[0] >= (0, 13):
        jobs["te"] = job.but(tp=2, spec="te")
    (stock,) = on_reference(train, plain)
    for run in on_npu(train_each, jobs, world=2)[0].values():
        torch.testing.assert_close(run, stock, rtol=0.02, atol=0)


def refusals():
    return [
        error_of(build, "RMSNorm", sequence_parallel=True, tensor_model_parallel_size=2),
        error_of(build, "RMSNorm", layernorm_zero_centered_gamma=True),
        error_of(build, "LayerNorm", persist_layer_norm=True),
    ]


def test_off_megatron_refuses_its_own_options():
    assert on_npu(refusals) == [[None] * 3]
    *errors, for_speed = on_npu(refusals, disable=["norm"])[0]
    assert all("not supported by torch" in error for error in errors) and for_speed is None
