"""Reference: stock Megatron on one rank, with each document as a sample of its own."""

import pytest

from tests.support.differential import Case, CaseTrainer, faults
from tests.support.gpt import Job, transformer_config
from tests.support.kernels import distance
from tests.support.ranks import RankFailure, on_npu
from tests.support.releases import layer_specs

MTP = {"mtp_num_layers": 2, "mtp_loss_scaling_factor": 1.0}
LAYOUTS = [("dp", "padded"), ("dp", "tail"), ("ring", "padded")]


@pytest.mark.megatron(since="0.13")  # Before that, MLA takes no packs.
@pytest.mark.feature("Packs with padding, under MLA and multi-token prediction")
def test_mla_restarts_its_positions_after_the_padding():
    cases = [Case("mla", layer_specs()[-1], layout, batches) for layout, batches in LAYOUTS[:2]]
    assert faults(cases) == [[]] * len(cases)


@pytest.mark.megatron(since="0.16")
@pytest.mark.feature("Packs with padding, under MLA and multi-token prediction")
def test_the_targets_of_multi_token_prediction_stay_within_their_documents():
    cases = [Case(layout=layout, batches=batches, both=MTP) for layout, batches in LAYOUTS]
    assert faults(cases) == [[]] * len(cases)


def effects_of_the_loss_mask():
    import torch

    effects = []
    for layout, batches in LAYOUTS:
        trainer = CaseTrainer(Case(layout=layout, batches=batches, both=MTP))
        inputs, found = trainer.model_inputs(trainer.micro_batches()[0]), []
        for mask in (inputs.pop("loss_mask"), None):
            loss = (trainer.gpt(**inputs, loss_mask=mask) * trainer.counted).sum()
            found.append(torch.autograd.grad(loss, list(trainer.gpt.mtp.parameters())))
        effects.append(distance(*found))
    return effects


@pytest.mark.megatron(since="0.16")
def test_padding_is_no_target_even_without_a_loss_mask():
    assert max(map(max, on_npu(effects_of_the_loss_mask, world=2))) < 1e-5


@pytest.mark.slow
@pytest.mark.megatron(since="0.16")
def test_off_padding_is_learnt():
    effects = on_npu(effects_of_the_loss_mask, world=2, disable=["padded_packs"])
    assert max(map(max, effects)) > 1e-2


@pytest.mark.megatron(until="0.13")
def test_targets_that_would_stop_at_the_end_of_a_rank_are_refused():
    with pytest.raises(RankFailure, match="shifts its targets within each rank"):
        on_npu(transformer_config, Job(config={**MTP, "context_parallel_size": 2}))
