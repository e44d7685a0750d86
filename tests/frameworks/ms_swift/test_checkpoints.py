"""Resuming, and the way to and from Hugging Face's format."""

import pytest
import torch
from safetensors.torch import load_file

from tests.frameworks.ms_swift import jobs

TP = {"tensor_model_parallel_size": 2, "sequence_parallel": True}
PP = {"pipeline_model_parallel_size": 2}
EP = {"expert_model_parallel_size": 2}
CP = {"context_parallel_size": 2}
SINKS = {"attention_backend": "fused"}
slow = pytest.mark.slow


def assert_same_weights(folder, expected, name="model.safetensors"):
    # peft keeps an adapter in fp32 outside training.
    check = {"rtol": 0, "atol": 0, "check_dtype": not name.startswith("adapter")}
    torch.testing.assert_close(load_file(folder / name), load_file(expected / name), **check)


@pytest.mark.parametrize(
    ("kind", "tuner", "layout"),
    [
        pytest.param("qwen3_moe", "lora", EP, id="moe-lora-ep"),
        pytest.param("qwen3_moe", "lora", TP, id="moe-lora-tp", marks=slow),
        pytest.param("qwen3_moe", "full", EP, id="moe-full-ep", marks=slow),
        pytest.param("gpt_oss", "lora", {**PP, **SINKS}, id="biases-lora-pp", marks=slow),
        pytest.param("qwen3", "lora", CP, id="lora-cp", marks=slow),
        pytest.param("qwen3", "full", TP, id="full-tp", marks=slow),
        pytest.param("qwen3", "full", CP, id="full-cp", marks=slow),
        pytest.param("qwen3", "lora", PP, id="lora-pp", marks=slow),
    ],
)
def test_a_resume_is_exact_and_so_is_an_export_on_one_rank(train, model, kind, tuner, layout):
    options = {"tuner_type": tuner, "no_save_optim": False, **layout}
    if tuner == "lora":
        options |= {"merge_lora": True, "lora_dropout": 0.1}
    options |= {"world": 2, "train_iters": 4, "save_steps": 2}
    options["megatron_extra_kwargs"] = '{"deterministic_mode": true}'
    source = "mcore_model" if tuner == "full" else "mcore_adapter"
    file = "model.safetensors" if tuner == "full" else "adapter_model.safetensors"
    whole = train(kind, **options)
    resumed = train(kind, **options, finetune=False, **{source: whole.folder / "checkpoint-2"})
    for name in ("loss", "grad_norm"):
        assert resumed.logged(name) == whole.logged(name)[2:]
    assert_same_weights(resumed.folder / "checkpoint-4", whole.folder / "checkpoint-4", file)

    exported = whole.folder.with_name(f"export-{whole.folder.name}")
    saved = {source: whole.folder / "checkpoint-4"}
    jobs.run("export", exported, **model(kind), **saved, to_hf=True, merge_lora=False)
    assert_same_weights(exported, whole.folder / "checkpoint-4", file)


@slow
@pytest.mark.parametrize(("kind", "layout"), [("qwen3", TP), ("qwen3_moe", EP)], ids=["tp", "ep"])
def test_to_megatron_and_back_changes_no_bit(model, tmp_path, kind, layout):
    jobs.run("export", tmp_path / "mcore", world=2, **model(kind), **layout, to_mcore=True)
    back = {"mcore_model": tmp_path / "mcore", "to_hf": True}
    jobs.run("export", tmp_path / "back", world=2, **model(kind), **PP, **back)
    assert_same_weights(tmp_path / "back", model(kind)["model"])


@slow
def test_a_routers_bias_comes_through_bf16_training_unchanged(train, model):
    job = train("ernie4_5_moe", world=2, tuner_type="full", train_iters=1, **PP)
    name = "model.layers.1.mlp.moe_statics.e_score_correction_bias"
    folders = job.folder / "checkpoint-1", model("ernie4_5_moe")["model"]
    saved, given = (load_file(folder / "model.safetensors")[name] for folder in folders)
    torch.testing.assert_close(saved, given, rtol=0, atol=0)


@slow
def test_a_reward_models_head_starts_alike_in_every_layout(train):
    options = {"rlhf_type": "rm", "tuner_type": "full", **jobs.FP32}
    one, two = (train("qwen3", "rlhf", world=world, **options) for world in (1, 2))
    assert 0 < one.logged("loss")[0] < 2
    for name in ("loss", "grad_norm"):
        assert two.logged(name) == pytest.approx(one.logged(name), rel=2e-4)
