"""Reference: stock Megatron, with the final norm moved behind multi-token prediction, as it is in
MindSpeed-LLM."""

import pytest
import torch

from tests.support import gpt, stock_mends
from tests.support.errors import error_of
from tests.support.ranks import on_npu, on_reference

pytestmark = pytest.mark.megatron(since="0.16")

AHEAD = {"mtp_num_layers": 1, "mtp_loss_scaling_factor": 1.0}
FLAG = {"mtp_before_final_norm": True}
FULL = {"recompute_granularity": "full", "recompute_method": "uniform", "recompute_num_layers": 1}


class Predicting(gpt.Trainer):
    def build_gpt(self):
        from megatron.core.models.gpt.gpt_layer_specs import get_gpt_decoder_block_spec

        layers = get_gpt_decoder_block_spec(self.config, False, self.config.normalization)
        return gpt.gpt_model(self.job, self.config, layers)


class MovedNorm(Predicting):
    def build_gpt(self):
        stock_mends.let_multi_token_prediction_run()
        return super().build_gpt()

    def place(self, model):
        model = super().place(model)
        norm = model.decoder.final_layernorm

        def normed(module, args, stacked):
            main, ahead = stacked.chunk(2)
            return torch.cat([norm.forward(main), ahead])

        norm.register_forward_hook(lambda module, args, output: args[0])
        model.mtp.register_forward_hook(normed)
        return model


def train(trainer=Predicting, tp=1, **config):
    from megatron.core import parallel_state

    parallel_state.destroy_model_parallel()
    trainer = trainer(gpt.Job(batch=2, tp=tp, config={**AHEAD, **config}))
    return trainer.run(2), {name: p.main_grad for name, p in trainer.gpt.named_parameters()}


def variants():
    refusal = error_of(lambda: train(**FLAG, mtp_num_layers=2))
    return train(**FLAG), train(**FLAG, **FULL), train(), refusal


@pytest.mark.feature("Multi-token prediction before the final norm")
def test_the_prediction_reads_what_the_final_norm_reads():
    [wanted] = on_reference(train, MovedNorm)
    [(plain, recomputed, megatrons, refusal)] = on_npu(variants)
    torch.testing.assert_close([plain, recomputed], [wanted] * 2, rtol=1e-4, atol=1e-5)
    assert megatrons[0]["grad_norms"] != pytest.approx(wanted[0]["grad_norms"], rel=1e-3)
    assert "only --mtp-num-layers 1" in refusal


def on_two_ranks():
    return train(tp=2, sequence_parallel=True, **FLAG)[0]


@pytest.mark.slow
def test_it_is_the_same_with_sequence_parallelism():
    [(wanted, _)] = on_reference(train, MovedNorm)
    torch.testing.assert_close(on_npu(on_two_ranks, world=2), [wanted] * 2, rtol=1e-4, atol=0)
