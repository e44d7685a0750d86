"""Reference: stock Megatron on one rank."""

import pytest
import torch

from tests.support.auxiliary_losses import AHEAD, PER_TOKEN, Job, Trainer, assert_as_on_one_rank
from tests.support.ranks import on_npu, on_reference

pytestmark = pytest.mark.megatron(since="0.14")


@pytest.mark.slow
def test_multi_token_prediction_counts_the_tokens_of_whole_sequences():
    ahead = Job(counted=(3, 9), config=AHEAD)
    # The first rank has no token of its own here, until the labels are rolled.
    late = ahead.but(counted=(4, 9)).given(**PER_TOKEN)
    assert_as_on_one_rank([(job.given(context_parallel_size=2), job) for job in (ahead, late)])


@pytest.mark.slow
@pytest.mark.megatron(since="0.20")
def test_it_counts_whole_sequences_with_an_input_mask():
    some = Job(counted=(2, 14), pictures=(5, 6, 9), config=AHEAD)
    jobs = some, some.given(**PER_TOKEN)
    assert_as_on_one_rank([(job.given(context_parallel_size=2), job) for job in jobs])


def predict_without_targets():
    trainer = Trainer(Job(counted=(0, 1), config=AHEAD))
    inputs = trainer.model_inputs(trainer.micro_batches()[0])
    with torch.no_grad():
        losses = trainer.gpt(**inputs)
        logits = trainer.gpt(**{**inputs, "labels": None})
    by_definition = -logits.log_softmax(-1).gather(-1, inputs["labels"][..., None])[..., 0]
    trainer.forward_backward()
    return losses, by_definition, trainer.gpt.mtp.layers[0].eh_proj.weight.main_grad


def token_losses():
    trainer = Trainer(Job())
    with torch.no_grad():
        return trainer.gpt(**trainer.model_inputs(trainer.micro_batches()[0]))


def test_multi_token_prediction_runs_without_labels_and_without_a_counted_token():
    losses, by_definition, gradient = on_npu(predict_without_targets)[0]
    torch.testing.assert_close([losses, by_definition], [on_reference(token_losses)[0]] * 2)
    assert not gradient.any()
