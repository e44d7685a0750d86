"""Reference: the same job without recomputation, and stock Megatron."""

import pytest
import torch

from tests.support import specs, tp_2d
from tests.support.activations import (
    GROUPED,
    TE,
    Trainer,
    change_nothing,
    outcome,
    peak_of_passes,
    resumes_exactly,
)
from tests.support.checkpoints import without
from tests.support.errors import error_of
from tests.support.kernels import needs_emulator
from tests.support.ranks import on_npu, on_reference
from tests.support.releases import layer_specs

ACTIVATION, NORM = {"recompute_activation_function": True}, {"recompute_norm": True}
BOTH = {**ACTIVATION, **NORM}
MEGATRONS = {"recompute_granularity": "selective", "recompute_modules": ["layernorm"]}
FIRST_WHOLE = {
    "recompute_granularity": "full",
    "recompute_method": "block",
    "recompute_num_layers": 1,
}
GPT = specs.MODELS["gpt"]
needs_te_spec = pytest.mark.megatron(since="0.13")


@pytest.mark.feature("Recomputing the activation and the norms")
@pytest.mark.deterministic
def test_losses_and_gradients_are_the_same():
    cases = [(GPT, BOTH), (GPT.but(spec="te", dropout=0.1), BOTH), (TE, BOTH), (GROUPED, NORM)]
    (found,) = on_npu(change_nothing, [case for case in cases if case[0].spec in layer_specs()])
    (stock,) = on_reference(outcome, GPT)
    assert found[0]["losses"] == pytest.approx(stock["losses"], rel=1e-5)
    torch.testing.assert_close(found[0]["gradients"], stock["gradients"], rtol=1e-3, atol=1e-5)


def grouped_experts():
    from megatron.core.transformer.moe.experts import TEGroupedMLP

    job = specs.configured(GROUPED, **ACTIVATION)
    experts = [m for m in Trainer(job).gpt.modules() if isinstance(m, TEGroupedMLP)]
    assert [m.activation_recompute for m in experts] == [True, True]
    torch.testing.assert_close(outcome(job), outcome(GROUPED), rtol=1e-5, atol=1e-6)


@needs_te_spec
def test_grouped_experts_take_megatrons_own_route():
    on_npu(grouped_experts)


@pytest.mark.slow
@needs_te_spec
@pytest.mark.deterministic
def test_also_across_ranks():
    overlapped = TE.but(ddp={"overlap_grad_reduce": True})
    split = specs.configured(TE.but(tp=2), sequence_parallel=True)
    on_npu(change_nothing, [(job, BOTH) for job in (overlapped, split, TE.but(pp=2))], world=2)


class Frozen(Trainer):
    """The first norm's input needs no gradient, but its weight does."""

    def build_gpt(self):
        gpt = super().build_gpt()
        gpt.embedding.requires_grad_(False)
        return gpt


@needs_te_spec
@pytest.mark.deterministic
def test_a_norm_learns_behind_a_frozen_embedding():
    on_npu(change_nothing, [(TE, BOTH), (GPT, BOTH)], Frozen)


def savings(job, settings):
    """In tensors of the hidden size."""
    job = specs.configured(job.but(sequence=64, steps=1, batch=1, vocabulary=2048), num_layers=3)
    peak_of_passes(job)  # Fills the caches of attention.
    plain, *peaks = (peak_of_passes(specs.configured(job, **each)) for each in [{}, *settings])
    return [(plain - peak) / (64 * 32 * job.dtype.itemsize) for peak in peaks]


@needs_emulator
@pytest.mark.parametrize("spec", layer_specs())
def test_each_layer_keeps_its_two_norms_and_its_activation_less(spec):
    one_layer = {**ACTIVATION, "recompute_activation_function_num_layers": 1}
    settings = [ACTIVATION, one_layer, NORM, MEGATRONS, FIRST_WHOLE, {**FIRST_WHOLE, **one_layer}]
    activation, one, norm, megatrons, whole, after = on_npu(savings, TE.but(spec=spec), settings)[0]
    # The activation is twice as wide. The allocator pads it, and a norm keeps statistics too.
    assert activation / 3 == one == after - whole == pytest.approx(2, rel=0.1)
    assert 6 <= norm == megatrons < 9


@needs_emulator
@needs_te_spec
def test_off_megatrons_flag_misses_the_fused_norms():
    assert on_npu(without, "recompute", savings, TE, [MEGATRONS]) == [[0]]


def twice_and_changed_in_place():
    from npu_adapter.ops import released

    gradients = []
    for wrap in (released.recomputable, lambda function, inputs: function(*inputs)):
        x = torch.arange(6.0, device="npu").requires_grad_()
        middle = wrap(torch.sin, [x])
        y = (middle * middle).view(2, 3)
        if wrap is released.recomputable:
            released.release(middle, until=y)
            assert middle.untyped_storage().nbytes() == 0
        y += 1
        for _ in range(2):
            y.sum().backward(retain_graph=True)
        gradients.append(x.grad)
    torch.testing.assert_close(*gradients)


def test_a_graph_may_be_kept_and_its_output_changed_in_place():
    on_npu(twice_and_changed_in_place, init=False)


@needs_te_spec
@pytest.mark.deterministic
def test_it_resumes_exactly(tmp_path):
    on_npu(resumes_exactly, specs.configured(TE.but(dropout=0.1), **BOTH), tmp_path)


@needs_te_spec
def test_a_count_beyond_the_layers_is_refused():
    job = specs.configured(TE, **NORM, recompute_norm_num_layers=3)
    assert "--recompute-norm-num-layers is 3" in on_npu(error_of, Trainer, job)[0]


def hooked_on_a_grid():
    run = tp_2d.fresh(tp_2d.job_2d(1, 2, NORM))
    run.run(1)
    run.gpt.decoder.layers[0].mlp.register_forward_pre_hook(lambda *_: None)
    return error_of(run.run, 1)


@needs_te_spec
def test_a_hook_is_refused_where_the_ranks_recompute_a_norm_together():
    assert all("Remove the hook" in error for error in on_npu(hooked_on_a_grid, world=2))
