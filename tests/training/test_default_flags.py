"""`pretrain()` with no flag that turns off the TransformerEngine spec or a fusion."""

import pytest

from tests.support.pretrain import LLAMA, PLAIN, pretrain
from tests.support.ranks import on_reference

BLOCKS = "--normalization RMSNorm --swiglu --disable-bias-linear --position-embedding-type rope"
MLA = """
    --multi-latent-attention --q-lora-rank 16 --kv-lora-rank 16 --qk-head-dim 8
    --qk-pos-emb-head-dim 4 --v-head-dim 8 --qk-layernorm
"""
EXPERTS = "--num-experts 4 --moe-grouped-gemm --expert-model-parallel-size 2 --overlap-grad-reduce"
DEFAULTS = ["persist_layer_norm", "gradient_accumulation_fusion", "masked_softmax_fusion"]


def what_runs(iteration, model):
    config = model.config
    fusions = [name for name in [*DEFAULTS, "apply_rope_fusion"] if getattr(config, name)]
    return type(model.decoder.layers[0].self_attention.linear_qkv).__name__, fusions


@pytest.mark.slow
def test_llama_in_bf16_on_two_ranks_trains_as_stock_megatron(tmp_path):
    (stock,) = pretrain(tmp_path, f"{PLAIN} {LLAMA} --bf16", side=on_reference)
    split = "--tensor-model-parallel-size 2 --sequence-parallel --use-distributed-optimizer"
    ours, _ = pretrain(tmp_path, f"{LLAMA} --bf16 {split}", world=2, after_step=what_runs)
    assert ours["observed"][0] == (
        "TELayerNormColumnParallelLinear",
        [*DEFAULTS, "apply_rope_fusion"],
    )
    assert ours["losses"] == pytest.approx(stock["losses"], rel=3e-3)
    assert ours["grad_norms"] == pytest.approx(stock["grad_norms"], rel=2e-2)


def test_gpt_with_tied_embeddings_in_fp32_trains_as_stock_megatron(tmp_path):
    (stock,) = pretrain(tmp_path, PLAIN, side=on_reference)
    (ours,) = pretrain(tmp_path, "", after_step=what_runs)
    assert ours["observed"][0] == ("TELayerNormColumnParallelLinear", DEFAULTS)
    assert ours["losses"] == pytest.approx(stock["losses"], rel=1e-5)
    assert ours["grad_norms"] == pytest.approx(stock["grad_norms"], rel=1e-4)


@pytest.mark.slow
@pytest.mark.deterministic
def test_mla_with_grouped_experts_saves_and_resumes_exactly(tmp_path):
    flags = f"{BLOCKS} {MLA} {EXPERTS} --bf16 --use-distributed-optimizer".split()
    whole, _ = pretrain(tmp_path, flags, world=2)
    flags += ["--save", tmp_path / "saved", "--load", tmp_path / "saved", "--save-interval", 100]
    pretrain(tmp_path, [*flags, "--exit-interval", 2], world=2)
    resumed, _ = pretrain(tmp_path, flags, world=2)
    assert resumed["losses"] == whole["losses"][2:]
    assert whole["losses"][-1] < whole["losses"][0]


def output_gradient(iteration, model):
    while hasattr(model, "module"):
        model = model.module
    return model.output_layer.weight.main_grad.to("cpu", copy=True)


@pytest.mark.slow
def test_with_qwens_vocabulary_the_output_layer_gets_stock_megatrons_gradient(tmp_path):
    flags = f"{LLAMA} --bf16 --vocab-size 151935 --train-iters 2 --tensor-model-parallel-size 2"
    options = {"world": 2, "after_step": output_gradient}
    stock = pretrain(tmp_path, f"{PLAIN} {flags}", side=on_reference, **options)
    for ours, theirs in zip(pretrain(tmp_path, flags, **options), stock, strict=True):
        assert ours["losses"] == pytest.approx(theirs["losses"], rel=3e-3)
        for found, wanted in zip(ours["observed"], theirs["observed"], strict=True):
            assert len(found) == 75968
            # Row by row, since the few words that occur would hide all others.
            assert ((found - wanted).norm(dim=1) / wanted.norm(dim=1)).max() < 0.05
