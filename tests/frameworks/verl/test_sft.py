"""verl's SFT trainer under Ray, with its default engine: Megatron through Megatron-Bridge.

Reference: transformers on the CPU for the first loss, and the uninterrupted run for a resume.
"""

import pandas
import pytest
import torch
import transformers

from tests.frameworks.verl import inputs, jobs

BATCH = 4
LORA_ON_EXPERTS = {
    "model.lora.rank": 8,
    "engine.expert_model_parallel_size": 2,
    "engine.expert_tensor_parallel_size": 1,
    "+engine.override_transformer_config.deterministic_mode": True,
}


@pytest.fixture(scope="module")
def home(tmp_path_factory):
    folder = tmp_path_factory.mktemp("sft")
    inputs.write_data(folder / "data.parquet", 4 * BATCH)
    return folder


def train(home, name, model, **options):
    common = {
        "engine": "megatron",
        "optim": "megatron",
        "optim.lr": 3e-3,
        "model.path": model,
        "data.train_files": home / "data.parquet",
        "data.train_batch_size": BATCH,
        "trainer.n_gpus_per_node": 2,
        "trainer.total_epochs": 1,
    }
    return jobs.run("sft_trainer_ray", home / name, {**common, **options})


@pytest.fixture(scope="module")
def straight(home, model):
    return train(
        home, "straight", model("qwen3_moe"), **LORA_ON_EXPERTS, **{"trainer.save_freq": 2}
    )


def first_loss(home, folder):
    """The mean over the answers' tokens in the batch that verl's sampler draws first."""
    model = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    rows = pandas.read_parquet(home / "data.parquet")["messages"]
    losses = []
    for index in list(torch.utils.data.DistributedSampler(rows, 1, 0))[:BATCH]:
        question, answer = rows[index]
        prompt = tokenizer.apply_chat_template([question], add_generation_prompt=True)["input_ids"]
        tokens = torch.tensor(tokenizer.apply_chat_template([question, answer])["input_ids"])
        logits = model(tokens[None]).logits[0, len(prompt) - 1 : -1]
        losses += torch.nn.functional.cross_entropy(logits, tokens[len(prompt) :], reduction="none")
    return torch.stack(losses).mean().item()


def test_lora_on_experts_starts_at_transformers_loss_and_learns(home, model, straight):
    losses = straight.column("train/loss")
    assert losses[0] == pytest.approx(first_loss(home, model("qwen3_moe")), rel=3e-3)
    assert len(losses) == 4 and losses[-1] < losses[0] - 0.3


def test_no_false_alarm_is_printed(straight):
    assert "EMULATED" in straight.output or "NPUs, torch_npu" in straight.output
    assert not jobs.false_alarms(straight.output)


def test_a_resume_is_exact(home, model, straight):
    start = {
        "trainer.resume_mode": "resume_path",
        "trainer.resume_from_path": home / "straight/global_step_2",
    }
    resumed = train(home, "resumed", model("qwen3_moe"), **LORA_ON_EXPERTS, **start)
    assert list(resumed.steps) == [3, 4]
    for name in ("train/loss", "train/grad_norm"):
        assert resumed.column(name) == straight.column(name)[2:]
