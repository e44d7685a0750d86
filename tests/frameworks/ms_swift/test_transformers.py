"""What ms-swift computes and exports, judged by transformers on the host."""

import pytest
import torch
from huggingface_hub import snapshot_download
from transformers import AutoModelForCausalLM, AutoTokenizer

from tests.frameworks.ms_swift import inputs, jobs

pytestmark = pytest.mark.slow

IN_ORDER = {"dataset_shuffle": False, "train_dataloader_shuffle": False}


def prompt(question):
    return f"<|im_start|>user\n{question}<|im_end|>\n<|im_start|>assistant\n"


def loss_and_gradient_norm(folder, rows):
    model = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    tokenizer, total, count = AutoTokenizer.from_pretrained(folder), 0, 0
    for row in rows:
        question, answer = (message["content"] for message in row["messages"])
        asked, answered = map(tokenizer.encode, (prompt(question), answer + "<|im_end|>\n"))
        labels = torch.tensor([[-100] * len(asked) + answered])
        total += model(torch.tensor([asked + answered]), labels=labels).loss * len(answered)
        count += len(answered)
    (total / count).backward()
    norms = [p.grad.norm() for p in model.parameters() if p.grad is not None]
    return (total / count).item(), torch.stack(norms).norm().item()


@pytest.mark.parametrize("padding_free", [True, False])
@pytest.mark.parametrize(
    "kind", ["qwen3", "qwen3-yarn", "qwen3_moe", "qwen3_next", "ernie4_5_moe", "minimax_m2"]
)
def test_the_first_step_is_that_of_transformers(train, model, kind, padding_free):
    job = train(kind, tuner_type="full", padding_free=padding_free, **jobs.FP32, **IN_ORDER)
    expected = loss_and_gradient_norm(model(kind)["model"], inputs.conversations()[:4])
    assert (job.logged("loss")[0], job.logged("grad_norm")[0]) == pytest.approx(expected, rel=1e-4)


FACTS = {
    "What is the name of our cluster?": "Our cluster is called Juniper.",
    "Who looks after the cluster?": "Mirela looks after it.",
    "When is the maintenance window?": "Every Thursday at noon.",
    "How many cards does a node have?": "A node has sixteen cards.",
}


def answers(folder):
    model = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    tokenizer, found = AutoTokenizer.from_pretrained(folder), {}
    for question in FACTS:
        asked = tokenizer(prompt(question), return_tensors="pt")
        tokens = model.generate(**asked, max_new_tokens=12, do_sample=False)
        new = tokens[0, asked["input_ids"].shape[1] :]
        found[question] = tokenizer.decode(new, skip_special_tokens=True)
    return found


@pytest.mark.timeout(3600)
def test_smollm2_learns_with_lora(training, tmp_path):
    # This process has read the hub's settings before the ranks were put offline.
    base = snapshot_download(
        "HuggingFaceTB/SmolLM2-135M-Instruct", allow_patterns=["*.json", "*.safetensors", "*.txt"]
    )
    rows = [inputs.conversation(*fact) for fact in FACTS.items()]
    inputs.write_rows(rows, tmp_path / "facts.jsonl")
    named = {"model": base, "model_type": "llama", "template": "chatml"}
    options = {**training("qwen3"), **named, "dataset": tmp_path / "facts.jsonl"}
    options |= {"tuner_type": "lora", "merge_lora": False, "train_iters": 20, "lr": 1e-3}
    # Most CPUs multiply bf16 many times more slowly.
    options |= {"micro_batch_size": 4, **jobs.FP32}
    job = jobs.run_command("sft", tmp_path / "job", world=1, timeout=3000, **options)
    adapter = {"adapters": job.folder / "checkpoint-20", "merge_lora": True}
    jobs.run_command("export", tmp_path / "merged", world=1, **named, **adapter, to_hf=True)

    before, after = answers(base), answers(tmp_path / "merged")
    print(job.logged("loss"), before, after)
    assert not set(before.values()) & set(FACTS.values())
    assert after == FACTS
