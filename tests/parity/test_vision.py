"""Reference: stock Megatron's LLaVA under the local spec, with torch's norm handed to CLIP."""

import functools

import pytest
import torch

from tests.support import gpt, stock_mends
from tests.support.rank import device, on_npu_side
from tests.support.ranks import RankFailure, on_npu, on_reference
from tests.support.runs import assert_same_run

pytestmark = pytest.mark.megatron(since="0.13")

JOB = gpt.Job(llama=False, batch=2, sequence=12, steps=3)
IMAGE = -200


class Llava(gpt.Trainer):
    """Twelve tokens, of which the image becomes five."""

    def build_gpt(self):
        from megatron.core.models.multimodal import llava_model, llava_spec
        from megatron.core.models.vision import vit_layer_specs
        from megatron.core.tensor_parallel import ColumnParallelLinear, RowParallelLinear
        from megatron.core.transformer.mlp import MLPSubmodules

        if self.job.spec == "te":
            language = llava_spec.decoder_model_with_transformer_engine_default_spec()
            vision = vit_layer_specs.get_vit_layer_with_transformer_engine_spec()
        else:
            language = llava_spec.decoder_model_with_local_default_spec()
            vision = vit_layer_specs.get_vit_layer_with_local_spec()
        if not on_npu_side():
            stock_mends.let_clip_run(vision)
        encoder, projection = (gpt.transformer_config(self.job.but(config={})) for _ in range(2))
        encoder.vision_model_type, self.config.language_model_type = "clip", "gpt"
        model = llava_model.LLaVAModel(
            self.config,
            language,
            self.job.vocabulary,
            32,
            encoder,
            vision,
            False,
            projection,
            MLPSubmodules(linear_fc1=ColumnParallelLinear, linear_fc2=RowParallelLinear),
            img_h=8,
            img_w=8,
            patch_dim=4,
        )
        model.model_type = model.language_model.model_type
        return model

    def model_inputs(self, rows):
        inputs = super().model_inputs(rows)
        images = torch.randn(1, 3, 8, 8, generator=torch.Generator().manual_seed(int(rows[0, 0])))
        inputs["input_ids"] = inputs["input_ids"].clone()
        inputs["input_ids"][:, 2] = IMAGE
        mask = torch.ones(1, self.job.sequence, device=device())
        return {**inputs, "images": images.to(device()), "attention_mask": None, "loss_mask": mask}

    def loss(self, output):
        return super().loss(output[0] * output[1])


def train(job):
    values_of = gpt.values_of

    def same_under_both_specs(shard):
        shard.key = shard.key.replace("input_layernorm.", "self_attention.linear_qkv.layer_norm_")
        return values_of(shard)

    gpt.values_of = same_under_both_specs
    trainer = Llava(job)
    run = trainer.run(job.steps)
    return run, trainer.gpt.vision_model.conv1.weight.main_grad


@functools.cache
def stock():
    return on_reference(train, JOB)[0]


@pytest.mark.feature("LLaVA")
@pytest.mark.parametrize("spec", ["local", "te"])
def test_llava_trains_as_stock(spec):
    run, gradient = on_npu(train, JOB.but(spec=spec))[0]
    assert_same_run(run, stock()[0])
    torch.testing.assert_close(gradient, stock()[1], atol=1e-5, rtol=1e-3)


def test_llava_trains_under_sequence_parallelism():
    job = JOB.but(spec="te", tp=2, config={"sequence_parallel": True})
    for run, _ in on_npu(train, job, world=2):
        assert_same_run(run, stock()[0])


def train_without_the_patch():
    import npu_adapter

    npu_adapter.undo("vision")
    train(JOB)


def test_off_clip_cannot_build_its_norm():
    with pytest.raises(RankFailure, match="unexpected keyword argument 'config'"):
        on_npu(train_without_the_patch)
