"""Reference: stock Megatron's hybrid model in one stage."""

import pytest

from tests.parity.test_mamba import JOB, SIZES, hybrid_model
from tests.support import gpt, hybrids
from tests.support.ranks import on_npu, on_reference
from tests.support.runs import assert_same_run

pytestmark = pytest.mark.megatron(since="0.13", until="0.16")

WHOLE = JOB.but(sequence=8, steps=2, config={**SIZES, "num_layers": 3})
CUTS = [{"account_for_embedding_in_pipeline_split": True}, {"num_layers_in_last_pipeline_stage": 1}]


class Hybrid(gpt.Trainer):
    def build_gpt(self):
        return hybrid_model(self.config, "M**")


def train_each_cut():
    from megatron.core import parallel_state

    runs = []
    for cut in CUTS:
        runs.append(hybrids.train(Hybrid, WHOLE.but(pp=2, config=WHOLE.config | cut)))
        parallel_state.destroy_model_parallel()
    return runs


@pytest.mark.feature("Mamba-2 hybrid")
def test_uneven_stages_hold_every_layer():
    (stock,) = on_reference(hybrids.train, Hybrid, WHOLE)
    for run in on_npu(train_each_cut, world=2)[0]:
        assert_same_run(run, stock)
