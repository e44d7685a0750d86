"""Reference: stock Megatron without fused accumulation."""

import zlib

import pytest
import torch

from tests.support import specs
from tests.support.gpt import gpt_model
from tests.support.rank import on_npu_side
from tests.support.ranks import on_npu, on_reference

pytestmark = pytest.mark.megatron(since="0.16")


PREDICTING = specs.configured(specs.MODELS["gpt"], mtp_num_layers=1, mtp_loss_scaling_factor=1.0)


class TiedAndPredicting(specs.Trainer):
    def build_gpt(self):
        from megatron.core.models.gpt import gpt_layer_specs
        from megatron.core.transformer import multi_token_prediction

        if not on_npu_side():
            # From 0.20, Megatron tests the layer against classes that need TransformerEngine.
            multi_token_prediction.is_inference_column_parallel_linear = lambda layer: False
        is_te = self.job.spec == "te"
        spec = gpt_layer_specs.get_gpt_decoder_block_spec(self.config, is_te)
        options = {"position_embedding_type": "rope", "share_embeddings_and_output_weights": True}
        gpt = gpt_model(self.job, self.config, spec, **options)
        # Megatron cannot list this model's shards, by which the weights are otherwise filled.
        gpt.sharded_state_dict = lambda **_: {}
        for name, parameter in gpt.named_parameters():
            generator = torch.Generator().manual_seed(zlib.crc32(name.encode()))
            parameter.data.copy_(torch.randn(parameter.shape, generator=generator) * 0.2)
        return gpt

    def model_inputs(self, rows):
        inputs = super().model_inputs(rows)
        return {**inputs, "loss_mask": torch.ones_like(inputs["labels"]).float()}


def gradient_of_the_table(job):
    run = TiedAndPredicting(job)
    run.run(2)
    return run.gpt.embedding.word_embeddings.weight.main_grad


def test_a_tied_table_keeps_the_gradient_of_its_lookup_on_the_last_stage():
    job = PREDICTING.but(pp=2)
    stock = on_reference(gradient_of_the_table, job, world=2)
    fused = specs.configured(job, gradient_accumulation_fusion=True)
    found = on_npu(gradient_of_the_table, fused, world=2)
    torch.testing.assert_close(found, stock, rtol=1e-3, atol=1e-5)
