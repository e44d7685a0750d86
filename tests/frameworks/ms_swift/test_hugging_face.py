"""`npu-adapter import` and `export`. Reference: transformers, on what `pretrain()` has trained."""

import json
import shlex
import shutil

import pytest
import torch
import transformers
from safetensors.torch import load_file

from tests.cuda import job
from tests.cuda.jobs import JOBS, TP
from tests.frameworks.ms_swift import inputs
from tests.support import ranks
from tests.support.command import npu_adapter
from tests.support.errors import error_of
from tests.support.rank import device
from tests.support.ranks import compared_with, on_npu

TOKENS = torch.arange(32)[None] * 7 % 120
# Scaled RoPE differs only in frequencies that need thousands of positions to turn.
MANY_TOKENS = torch.arange(2048)[None] * 7 % 120
LLAMA3 = {"factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0, "rope_theta": 5e5}
LLAMA3 |= {"rope_type": "llama3", "original_max_position_embeddings": 8192}
YARN = {"rope_type": "yarn", "factor": 4.0, "mscale": 1.0, "mscale_all_dim": 0.7, "rope_theta": 1e4}
ROUTED = {"n_routed_experts": 8, "num_experts_per_tok": 4, "moe_intermediate_size": 48}
ROUTED |= {"first_k_dense_replace": 1, "routed_scaling_factor": 2.5, "n_group": 1, "topk_group": 1}
LATENT = {"q_lora_rank": 24, "kv_lora_rank": 16, "qk_nope_head_dim": 16, "qk_rope_head_dim": 16}
LATENT |= {"v_head_dim": 16, "num_key_value_heads": 4, "max_position_embeddings": 16384}
MODELS = {
    # As SmolLM2's, its heads do not divide among two ranks. Nor do its tokens.
    "llama": {"num_attention_heads": 9, "num_key_value_heads": 3, "hidden_size": 72}
    | {"vocab_size": 383, "tie_word_embeddings": True},
    "qwen3_moe": {**inputs.EXPERTS, "norm_topk_prob": True},
    "llama-3": {"rope_parameters": LLAMA3, "max_position_embeddings": 65536},
    "llama-3.2": {"rope_parameters": LLAMA3 | {"factor": 32.0}, "max_position_embeddings": 131072}
    | {"tie_word_embeddings": True},
    "qwen2": {},
    "qwen3": {"tie_word_embeddings": True, "head_dim": 32},
    "qwen2_moe": {**inputs.EXPERTS, "shared_expert_intermediate_size": 40},
    "glm4_moe": {**ROUTED, "use_qk_norm": True, "attention_bias": True},
    "deepseek_v3": {**ROUTED, **LATENT, "n_group": 4, "topk_group": 2}
    | {"rope_parameters": YARN | {"original_max_position_embeddings": 4096}},
}
QUICK = ["llama", "qwen3_moe"]
#: A change to a model's config.json, and what the refusal says.
REFUSED = {
    "are converted": {"model_type": "gemma"},
    "hidden_act='gelu'": {"hidden_act": "gelu"},
    "no flags for the rotary embedding": {"rope_parameters": LLAMA3 | {"low_freq_factor": 2.0}},
    "mlp_bias=True": {"mlp_bias": True},
    "no place for": {"num_hidden_layers": 1},
    "lacks a weight": {"num_hidden_layers": 3},
    "Set tie_word_embeddings": {"tie_word_embeddings": True},
}

# 0.19's megatron.training needs Python 3.12, and the one below cannot read its checkpoints.
pytestmark = pytest.mark.megatron(until="0.18")


@pytest.fixture(autouse=True)
def with_pretrain(monkeypatch):
    """This environment's release has no megatron.training, so that of `make setup` trains."""
    monkeypatch.setattr(ranks, "training_path", lambda: ranks.ROOT / ".venv/megatron-training")
    compared_with("transformers on the CPU")


def write_model(kind, folder):
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(
        kind.partition("-")[0], **inputs.SHAPE | MODELS[kind]
    )
    model = transformers.AutoModelForCausalLM.from_config(config)
    for name, weight in model.state_dict().items():
        if "norm" in name or name.endswith("bias"):
            weight += 0.1 * torch.randn_like(weight)
    model.save_pretrained(folder)


def convert_each(requests):
    """One process for all, as the bridge is slow to import. Each gives a report or an error."""
    from npu_adapter.converting import exporting, folders, importing, model

    model.start()
    outcomes = []

    def convert(source, target, option):
        is_import = isinstance(option, int)
        with folders.drafted(target) as draft:
            source = source if is_import else folders.iteration_in(source)
            outcomes.append(
                (importing if is_import else exporting).run(source, draft, target, option)
            )

    for request in requests:
        if error := error_of(convert, *request):
            outcomes.append(error)
    return outcomes


def converted(*requests):
    return on_npu(convert_each, requests, init=False)[0]


def train_and_predict(flags, tokens):
    models, build = [], job.gpt_model
    job.gpt_model = lambda *args, **kwargs: models.append(build(*args, **kwargs)) or models[-1]
    job.train(flags, own_weights=True)
    tokens = tokens.to(device())
    with torch.no_grad():
        return models[0].eval()(tokens, None, None, runtime_gather_output=True)


def trained_logits(flags, folder, world=1, tokens=TOKENS, disable=()):
    flags += f" --train-iters 2 --save {folder} --save-interval 2"
    options = {"world": world, "disable": disable, "init": False, "training": True}
    return on_npu(train_and_predict, flags, tokens, **options)[0][0]


def assert_predicts(folder, logits, tokens=TOKENS):
    model, found = transformers.AutoModelForCausalLM.from_pretrained(
        folder, output_loading_info=True
    )
    assert not any(found.values()), found
    torch.testing.assert_close(model(tokens).logits[0], logits, rtol=0, atol=1e-4)


def assert_same_weights(found, wanted):
    weights = (load_file(folder / "model.safetensors") for folder in (found, wanted))
    torch.testing.assert_close(*weights, rtol=0, atol=0)


@pytest.mark.parametrize(
    "kinds",
    [QUICK, pytest.param([k for k in MODELS if k not in QUICK], marks=pytest.mark.slow)],
    ids=["two", "others"],
)
def test_a_model_comes_back_as_it_was_and_as_it_was_trained(tmp_path, kinds):
    world = 2 if kinds == QUICK else 1
    homes = [tmp_path / kind for kind in kinds]
    for home in homes:
        write_model(home.name, home / "model")
    reports = converted(*((home / "model", home / "imported", world) for home in homes))
    assert not [report for report in reports if isinstance(report, str)]
    logits, requests = {}, []
    for home, report in zip(homes, reports, strict=True):
        layout = f" {TP} --sequence-parallel --use-distributed-optimizer" * (world == 2)
        logits[home] = trained_logits(" ".join(report["flags"]) + layout, home / "run", world)
        requests += [(home / "imported", home / "back", None)]
        requests += [(home / "run", home / "trained", home / "model")]
        # With no config to follow, it finds the family by itself.
        requests += [(home / "run", home / "found", None)] * (home.name != "llama")
    assert not [outcome for outcome in converted(*requests) if isinstance(outcome, str)]
    for home in homes:
        assert_same_weights(home / "back", home / "model")
        for exported in {*home.glob("trained"), *home.glob("found")}:
            assert_predicts(exported, logits[home])
        # Two steps have moved it, and not as far as other weights would be.
        before = transformers.AutoModelForCausalLM.from_pretrained(home / "model")(TOKENS).logits
        change = (logits[home][:, : before.shape[-1]] - before[0]).norm() / before.norm()
        assert 0.01 < change < 0.9, home.name


@pytest.mark.slow
def test_what_would_become_another_model_is_refused_and_leaves_nothing(tmp_path):
    write_model("llama-3", tmp_path / "model")
    config, requests = json.loads((tmp_path / "model/config.json").read_text()), {}
    for index, (cause, change) in enumerate(REFUSED.items()):
        folder = shutil.copytree(tmp_path / "model", tmp_path / f"changed{index}")
        (folder / "config.json").write_text(json.dumps(config | change))
        requests[cause] = folder, tmp_path / "out", 1
    trained_logits(JOBS["window"].flags, tmp_path / "window")
    requests["The nearest is llama: window_size is"] = tmp_path / "window", tmp_path / "out", None
    requests["holds another model"] = tmp_path / "window", tmp_path / "out", tmp_path / "model"
    for cause, outcome in zip(requests, converted(*requests.values()), strict=True):
        assert cause in outcome
    assert not (tmp_path / "out").exists()


def export_with_another_norm(source, folder):
    from megatron.core.dist_checkpointing import ShardedTensor

    from npu_adapter.converting import model

    name, shards_of = (
        "decoder.layers.self_attention.linear_q_proj.layer_norm_weight",
        model.shards_of,
    )
    norm = {name: ShardedTensor.from_rank_offsets(name, torch.ones(2, 64))}
    model.shards_of = lambda *args: shards_of(*args) | norm
    return convert_each(
        [(source, folder / "imported", 1), (folder / "imported", folder / "out", None)]
    )


@pytest.mark.slow
def test_a_weight_that_the_export_would_drop_stops_it(tmp_path):
    write_model("qwen2", tmp_path / "model")
    [(_, refusal)] = on_npu(export_with_another_norm, tmp_path / "model", tmp_path, init=False)
    assert "128 numbers that the Hugging Face model has no place for" in refusal
    assert not (tmp_path / "out").exists()


@pytest.mark.slow
def test_llama_32_keeps_its_factor_and_a_job_that_ignored_it_exports_what_it_trained(tmp_path):
    write_model("llama-3.2", tmp_path / "model")
    [report] = converted((tmp_path / "model", tmp_path / "imported", 1))
    flags, logits = " ".join(report["flags"]), {}
    for factor, disabled in (32, []), (8, ["rope_scaling_factor"]):
        run = tmp_path / f"run{factor}"
        logits[factor] = trained_logits(
            f"{flags} --lr 0", run, tokens=MANY_TOKENS, disable=disabled
        )
    assert_predicts(tmp_path / "model", logits[32], MANY_TOKENS)
    assert (logits[32] - logits[8]).abs().max() > 0.01
    converted(*((tmp_path / f"run{factor}", tmp_path / f"out{factor}", None) for factor in logits))
    for factor in logits:
        assert_predicts(tmp_path / f"out{factor}", logits[factor], MANY_TOKENS)


@pytest.mark.slow
def test_the_commands_carry_the_tokenizer_and_the_dtype(tmp_path):
    source, checkpoint, back = (tmp_path / name for name in ("my model", "a checkpoint", "back"))
    inputs.write_model("qwen3", source)
    (source / "config.json").write_bytes(b"\xef\xbb\xbf" + (source / "config.json").read_bytes())
    imported = npu_adapter("import", source, checkpoint)
    flags = shlex.split(imported.stdout)
    assert imported.returncode == 0 and flags == (checkpoint / "flags.txt").read_text().splitlines()
    assert flags[flags.index("--pretrained-checkpoint") + 1] == str(checkpoint)
    assert npu_adapter("export", checkpoint, back, "--json").report["model_type"] == "qwen3"
    assert_same_weights(back, source)
    assert transformers.AutoTokenizer.from_pretrained(back).eos_token == inputs.SPECIAL[2]
