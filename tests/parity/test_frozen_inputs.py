"""Reference: the same model without recomputation."""

import pytest

from tests.support.differential import Case, CaseTrainer
from tests.support.kernels import distance
from tests.support.rank import megatron_release
from tests.support.ranks import on_npu

FULL = {"recompute_granularity": "full", "recompute_method": "uniform", "recompute_num_layers": 1}
NORMS = {"recompute_granularity": "selective", "recompute_modules": ["layernorm"]}


def gradients(recomputation, trained, both):
    trainer = CaseTrainer(Case(spec="local", both=both, ours=recomputation))
    for name, parameter in trainer.gpt.named_parameters():
        parameter.requires_grad_(name.startswith(trained))
    trainer.forward_backward()
    return [p.main_grad for p in trainer.gpt.parameters() if p.requires_grad]


def errors():
    cases = [(FULL, "decoder", {}), (NORMS, "decoder", {})]
    if megatron_release() >= (0, 14):
        cases.append((FULL, "mtp", {"mtp_num_layers": 1, "mtp_loss_scaling_factor": 1.0}))
    return [distance(gradients(*case), gradients({}, *case[1:])) for case in cases]


@pytest.mark.feature("Recomputation after frozen layers")
def test_recomputed_layers_train_after_frozen_ones():
    assert max(on_npu(errors)[0]) < 1e-6


def share_of_zeros_without_the_patch():
    import npu_adapter

    npu_adapter.undo("frozen_inputs")
    found = gradients(FULL, "decoder", {})
    return sum(not gradient.any() for gradient in found) / len(found)


def test_off_only_the_last_norm_trains():
    assert on_npu(share_of_zeros_without_the_patch)[0] > 0.9
