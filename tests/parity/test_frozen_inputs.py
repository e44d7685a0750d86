"""Reference: stock Megatron without recomputation."""

import pytest

from tests.support import stock_mends
from tests.support.differential import Case, CaseTrainer, faults
from tests.support.hybrids import MAMBA
from tests.support.kernels import distance
from tests.support.rank import megatron_release, on_npu_side
from tests.support.ranks import on_npu, on_reference

FULL = {"recompute_granularity": "full", "recompute_method": "uniform", "recompute_num_layers": 1}
NORMS = {"recompute_granularity": "selective", "recompute_modules": ["layernorm"]}


def gradients(recomputation, trained, both):
    trainer = CaseTrainer(Case(spec="local", both=both, ours=recomputation))
    for name, parameter in trainer.gpt.named_parameters():
        parameter.requires_grad_(name.startswith(trained))
    trainer.forward_backward()
    return [p.main_grad for p in trainer.gpt.parameters() if p.requires_grad]


def of_each_case(recomputes):
    if not on_npu_side():
        stock_mends.let_multi_token_prediction_run()
    cases = [(FULL, "decoder", {}), (NORMS, "decoder", {})]
    if megatron_release() >= (0, 14):
        cases.append((FULL, "mtp", {"mtp_num_layers": 1, "mtp_loss_scaling_factor": 1.0}))
    return [gradients(how if recomputes else {}, *rest) for how, *rest in cases]


@pytest.mark.feature("Recomputation after frozen layers")
@pytest.mark.deterministic
def test_recomputed_layers_train_after_frozen_ones():
    (found,), (kept,) = on_npu(of_each_case, True), on_npu(of_each_case, False)
    assert max(map(distance, found, kept)) < 1e-6
    assert max(map(distance, found, on_reference(of_each_case, False)[0])) < 1e-5


@pytest.mark.megatron(since="0.16")
def test_so_do_those_of_a_hybrid_model():
    """Its stack recomputes whole layers from 0.18, and an MLP's or attention's parts before."""
    parts = NORMS | {"recompute_modules": ["mlp"]}
    cases = [Case(pattern="-M", both=MAMBA, ours=how, frozen="matrices") for how in (FULL, parts)]
    assert faults(cases) == [[], []]


def share_of_zeros_without_the_patch():
    import npu_adapter

    npu_adapter.undo("frozen_inputs")
    found = gradients(FULL, "decoder", {})
    return sum(not gradient.any() for gradient in found) / len(found)


def test_off_only_the_last_norm_trains():
    assert on_npu(share_of_zeros_without_the_patch)[0] > 0.9
