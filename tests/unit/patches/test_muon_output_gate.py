"""Muon cuts a gated projection as Megatron's attention does."""

from unittest import mock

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


def widths_for_the_older_muon():
    """Up to the optimizer itself, whose package the environments of these releases lack."""
    from megatron.core.optimizer import OptimizerConfig, muon

    trainer = gpt.Trainer(gpt.Job(config={"attention_output_gate": True}, batch=1))
    trainer.run(1)
    muon.HAVE_EMERGING_OPTIMIZERS = True
    muon.TensorParallelMuon = built = mock.Mock(side_effect=InterruptedError)
    with pytest.raises(InterruptedError):
        muon.get_megatron_muon_optimizer(OptimizerConfig(lr=0.1), [trainer.model])
    return built.call_args.kwargs["qkv_split_shapes"]


@pytest.mark.megatron(since="0.16", until="0.17")
@pytest.mark.feature("Muon's view of an output gate")
def test_the_older_muon_does_too():
    assert on_npu(widths_for_the_older_muon) == [[16, 16, 8, 8]]
