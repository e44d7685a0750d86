"""Reference: stock Megatron's local specs with the same weights. These models ask for
TransformerEngine or its version on behalf of the layers that the `te_spec` patch supplies.
"""

import json

import pytest
import torch

from tests.support import gpt, specs
from tests.support.rank import device
from tests.support.ranks import on_npu, on_reference

pytestmark = pytest.mark.megatron(since="0.13")

IS_TOKEN = torch.arange(8) < torch.tensor([[5], [8]])


def drawn(*shape):
    return torch.randn(*shape, generator=torch.Generator().manual_seed(0)).to(device())


def tokens():
    return (torch.arange(16).view(2, 8) * 7 % 32).to(device())


def two_steps(model, forward):
    """Outputs, and all gradients sorted, since the specs list their parameters differently."""
    model.to(device())
    gpt.fill_weights(model)
    results = []
    for _ in range(2):
        model.zero_grad()
        output = forward(model)
        (output * drawn(*output.shape)).mean().backward()
        trained = [p for p in model.parameters() if p.grad is not None]
        results.append([output.detach(), torch.cat([p.grad.flatten() for p in trained]).sort()[0]])
        with torch.no_grad():
            for parameter in trained:
                parameter -= 0.1 * parameter.grad
    return results


def bert(use_te):
    from megatron.core.models.bert import bert_layer_specs
    from megatron.core.models.bert.bert_model import BertModel
    from megatron.core.transformer.enums import AttnBackend

    backend = AttnBackend.flash if use_te else AttnBackend.auto
    config = gpt.transformer_config(gpt.Job(llama=False, config={"attention_backend": backend}))
    kind = "with_transformer_engine" if use_te else "local"
    get_spec = getattr(bert_layer_specs, f"get_bert_layer_{kind}_spec", None)
    spec = get_spec() if get_spec else getattr(bert_layer_specs, f"bert_layer_{kind}_spec")
    model = BertModel(config, 0, spec, 32, 8, post_process=False)
    is_token = IS_TOKEN.to(device())
    return two_steps(model, lambda model: model(tokens(), is_token.long())[is_token.t()])


def t5_decoder(use_te):
    from megatron.core.datasets.t5_dataset import T5MaskedWordPieceDataset
    from megatron.core.models.T5 import t5_spec
    from megatron.core.transformer.transformer_block import TransformerBlock

    kind = "transformer_engine_default" if use_te else "local"
    spec = getattr(t5_spec, f"decoder_model_with_{kind}_spec")()
    block = TransformerBlock(gpt.transformer_config(gpt.Job(llama=False)), spec)
    source, target = IS_TOKEN.long().to(device()), torch.ones_like(tokens())
    _, own, cross = T5MaskedWordPieceDataset.config_attention_mask(
        source, target, source == 0, target == 0, use_local=not use_te
    )
    x = drawn(8, 2, 32)
    return two_steps(block, lambda block: block(x, own, context=x.flip(0), context_mask=cross))


def heterogeneous(use_te):
    from megatron.core.models.gpt.heterogeneous import heterogeneous_layer_specs
    from megatron.core.transformer.heterogeneous import heterogeneous_config
    from megatron.core.transformer.transformer_block import TransformerBlock

    def part(kind, **size):
        size = size if kind == "whole" else dict.fromkeys(size)
        return {"no_op": kind == "none", "replace_with_linear": kind == "linear", **size}

    kinds = [("whole", "whole"), ("linear", "none"), ("none", "linear")]
    layers = [
        {"attention": part(attention, num_query_groups=2), "mlp": part(mlp, ffn_hidden_size=64)}
        for attention, mlp in kinds
    ]
    config = heterogeneous_config.HeterogeneousTransformerConfig(
        num_layers=3,
        hidden_size=32,
        num_attention_heads=4,
        normalization="RMSNorm",
        qk_layernorm=True,
        hidden_dropout=0,
        attention_dropout=0,
        use_cpu_initialization=True,
        heterogeneous_layers_config_encoded_json=json.dumps({"block_configs": layers}),
    )
    spec = heterogeneous_layer_specs.get_gpt_heterogeneous_layer_spec(config, use_te)
    future = torch.ones(1, 1, 8, 8, dtype=torch.bool).triu(1).to(device())
    return two_steps(TransformerBlock(config, spec), lambda block: block(drawn(8, 2, 32), future))


def run(model, use_te):
    gpt.start_megatron()
    return model(use_te)


@pytest.mark.parametrize("model", [bert, t5_decoder, heterogeneous])
def test_outputs_and_gradients_match_the_local_spec(model):
    expected = on_reference(run, model, False)[0]
    torch.testing.assert_close(on_npu(run, model, True)[0], expected, rtol=1e-4, atol=1e-5)


def specs_for_speed():
    from megatron.core.models.gpt import gpt_layer_specs as layers

    plain = layers.get_gpt_layer_with_transformer_engine_spec
    pairs = [
        (plain(use_te_op_fuser=True), plain()),
        (layers.get_mlp_module_spec(use_te_op_fuser=True), layers.get_mlp_module_spec()),
    ]
    if hasattr(layers, "get_gpt_layer_with_inference_spec"):
        pairs.append((layers.get_gpt_layer_with_inference_spec(True), plain(qk_layernorm=True)))
    return [(repr(asked), repr(expected)) for asked, expected in pairs]


def test_the_op_fuser_and_the_inference_spec_give_the_plain_layers():
    results = on_npu(specs_for_speed, init=False)
    assert all(asked == expected for asked, expected in results[0])
    assert results.output.count("--use-transformer-engine-op-fuser") == 1


class FusedDownProjections(specs.Trainer):
    def layer_spec(self):
        self.config.mla_down_proj_fusion = True
        return super().layer_spec()


def train_with_fused_down_projections(job, weights, saved):
    trainer = FusedDownProjections(job, weights)
    assert any("linear_qkv_down_proj" in name for name, _ in trainer.gpt.named_parameters())
    trainer.save_weights(saved)
    return trainer.run(job.steps)


@pytest.mark.megatron(since="0.17")
@pytest.mark.deterministic
def test_mla_with_fused_down_projections_trains_as_without(tmp_path):
    job, weights = specs.MODELS["mla"].but(spec="te", steps=2), str(tmp_path / "weights")
    expected = on_npu(specs.train, job, None, weights)[0]
    fused = on_npu(train_with_fused_down_projections, job, weights, str(tmp_path / "fused"))[0]
    assert fused["losses"] == pytest.approx(expected["losses"], rel=1e-5)
    assert on_npu(specs.train, job, str(tmp_path / "fused"))[0]["losses"] == expected["losses"]


def config_with_the_packing_scheduler():
    settings = {"sequence_packing_scheduler": "dp_balanced", "max_seqlen_per_dp_cp_rank": 16}
    return gpt.transformer_config(gpt.Job(config=settings)).variable_seq_lengths


@pytest.mark.megatron(since="0.20")
def test_the_packing_scheduler_is_accepted():
    assert on_npu(config_with_the_packing_scheduler) == [True]
