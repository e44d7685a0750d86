"""Reference: stock Megatron on one stage, which has one table."""

import pytest

from tests.parity.test_tied_embedding_gradient import PREDICTING, TiedAndPredicting
from tests.support.ranks import on_npu, on_reference


class WithRates(TiedAndPredicting):
    def build_optimizer(self):
        optimizer = super().build_optimizer()
        for group in optimizer.param_groups:  # As Megatron's scheduler does.
            group["lr"] = group["max_lr"]
        return optimizer


def movement_of_the_table(job):
    run = WithRates(job)
    table = run.gpt.embedding.word_embeddings.weight
    before = table.detach().clone()
    run.run(1)
    return (table.detach() - before).abs().max().item()


@pytest.mark.megatron(since="0.16")
def test_both_copies_of_the_table_take_the_decoupled_rate():
    rates = {"decoupled_lr": 0.1, "decoupled_min_lr": 0.0, "weight_decay": 0.0}
    moved = on_npu(movement_of_the_table, PREDICTING.but(pp=2, optimizer=rates), world=2)
    (stock,) = on_reference(movement_of_the_table, PREDICTING.but(optimizer=rates))
    assert moved == pytest.approx([stock, stock], rel=1e-3)
    assert moved == pytest.approx([0.1, 0.1], rel=1e-3)  # Adam's first step is its rate.
