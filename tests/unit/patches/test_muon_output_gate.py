"""Muon cuts a gated projection as Megatron's attention does."""

import pytest

from tests.support import gpt
from tests.support.ranks import on_npu


def widths_for_muon():
    from megatron.core.optimizer.emerging_optimizers import _get_qkv_split_shapes

    trainer = gpt.Trainer(gpt.Job(config={"attention_output_gate": True}, batch=1))
    trainer.run(1)
    rows = len(trainer.gpt.decoder.layers[0].self_attention.linear_qkv.weight)
    return _get_qkv_split_shapes(trainer.config), rows // trainer.config.num_query_groups


@pytest.mark.megatron(since="0.18", until="0.19")
@pytest.mark.feature("Muon's view of an output gate")
def test_muon_cuts_the_gate_out_of_the_projection():
    widths, rows = on_npu(widths_for_muon)[0]
    assert widths == [16, 16, 8, 8] and sum(widths) == rows
