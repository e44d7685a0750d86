"""Reference: stock Megatron without recomputation, since it raises with it."""

import pytest
import torch

from tests.support import gpt
from tests.support.differential import Case, faults
from tests.support.errors import error_of
from tests.support.rank import device, megatron_release
from tests.support.ranks import on_npu

pytestmark = pytest.mark.megatron(since="0.14", until="0.18")

FULL = {"recompute_granularity": "full", "recompute_method": "uniform", "recompute_num_layers": 1}


class Predicting(gpt.Trainer):
    def build_gpt(self):
        from megatron.core.models.gpt import gpt_layer_specs

        spec = gpt_layer_specs.get_gpt_decoder_block_spec(self.config, True)
        return gpt.gpt_model(self.job.but(spec="te"), self.config, spec)

    def model_inputs(self, rows):
        from megatron.core.packed_seq_params import PackedSeqParams

        inputs = {**super().model_inputs(rows), "loss_mask": torch.ones(1, 16, device=device())}
        if megatron_release() >= (0, 16):  # Earlier releases do not pack for this model.
            ends = torch.tensor([0, 5, 16], dtype=torch.int32, device=device())
            packed = PackedSeqParams("thd", ends, ends, max_seqlen_q=11, max_seqlen_kv=11)
            inputs.update(attention_mask=None, packed_seq_params=packed)
        return inputs


def train(recompute, patched=True):
    import npu_adapter

    if not patched:
        npu_adapter.undo("mtp_recompute")
    ahead = {"mtp_num_layers": 1, "mtp_loss_scaling_factor": 0.1}
    job = gpt.Job(batch=2, dropout=0.1, config={**ahead, **recompute})
    trainer = Predicting(job)
    if not patched:
        return error_of(trainer.run, 1)
    return trainer.run(2), {name: p.main_grad for name, p in trainer.gpt.named_parameters()}


@pytest.mark.feature("Multi-token prediction, recomputed")
def test_recomputation_changes_no_loss_and_no_gradient():
    torch.testing.assert_close(on_npu(train, FULL)[0], on_npu(train, {})[0])


def test_every_gradient_is_stock_megatrons():
    assert faults(
        [Case(both={"mtp_num_layers": 1, "mtp_loss_scaling_factor": 1.0}, ours=FULL)]
    ) == [[]]


@pytest.mark.megatron(since="0.16")
def test_off_it_raises():
    assert on_npu(train, FULL, False)[0].startswith("TypeError")
