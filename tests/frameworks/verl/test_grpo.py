"""GRPO through verl's own trainer, with a Megatron actor and reference, all offloaded.

The rollout is not one of verl's: transformers_rollout.py samples on the CPU. It is also the
reference, since verl compares the actor's probabilities with the sampler's at every step.
"""

from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

from tests.frameworks.verl import inputs, jobs

pytestmark = [pytest.mark.slow, pytest.mark.timeout(jobs.TIMEOUT + 60)]

WORKERS = {
    "model.use_remove_padding": True,
    "actor.optim.lr": 3e-3,
    "actor.ppo_mini_batch_size": 4,
    "actor.ppo_micro_batch_size_per_gpu": 8,
    "actor.use_kl_loss": True,
    "actor.entropy_coeff": 0.01,
    "actor.megatron.tensor_model_parallel_size": 2,
    "actor.megatron.param_offload": True,
    "actor.megatron.optimizer_offload": True,
    "actor.checkpoint.save_contents": "[model]",
    "ref.megatron.param_offload": True,
    "ref.log_prob_micro_batch_size_per_gpu": 8,
    "rollout.name": "transformers",
    "rollout.n": 4,
    "rollout.tensor_model_parallel_size": 2,
    "rollout.calculate_log_probs": True,
    "rollout.log_prob_micro_batch_size_per_gpu": 8,
    "rollout.agent.num_workers": 1,
}


@pytest.fixture(scope="module")
def home(tmp_path_factory):
    return tmp_path_factory.mktemp("grpo")


@pytest.fixture(scope="module")
def grpo(home, model):
    data = inputs.write_data(home / "data.parquet", 12)
    workers = {**WORKERS, "model.path": model("qwen3")}
    options = {
        "model_engine": "megatron",
        "algorithm.adv_estimator": "grpo",
        **{f"actor_rollout_ref.{name}": value for name, value in workers.items()},
        "data.train_files": data,
        "data.val_files": data,
        "data.train_batch_size": 4,
        "data.max_prompt_length": 64,
        "data.max_response_length": 12,
        "data.dataloader_num_workers": 0,
        "reward.num_workers": 1,
        "reward.custom_reward_function.path": Path(__file__).with_name("reward.py"),
        "transfer_queue.backend.SimpleStorage.num_data_storage_units": 1,
        "trainer.n_gpus_per_node": 2,
        "trainer.total_epochs": 1,
        "trainer.save_freq": 1,
        "trainer.val_before_train": False,
    }
    rollout = "tests.frameworks.verl.transformers_rollout"
    env = {"VERL_USE_EXTERNAL_MODULES": rollout, "SAMPLER_FOLDER": str(home)}
    return jobs.run("main_ppo", home / "job", options, **env)


def test_the_policy_moves_away_from_the_reference(grpo):
    assert all(0.01 < norm < 100 for norm in grpo.column("actor/grad_norm"))
    first, *later = grpo.column("actor/kl_loss")
    assert first < 1e-6 and len(later) == 2 and min(later) > 1e-2


def test_after_each_update_the_sampler_has_the_weights_that_the_actor_saved(grpo, home, model):
    saved = [home / f"job/global_step_{step}/actor/model/huggingface" for step in (1, 2, 3)]
    embeddings = set()
    for step, folder in enumerate([Path(model("qwen3")), *saved]):
        update = torch.load(home / f"update_{step}.pt")
        [file] = folder.glob("*.safetensors")
        wanted = {name: weight.float() for name, weight in load_file(file).items()}
        wanted.setdefault("lm_head.weight", wanted["model.embed_tokens.weight"])
        torch.testing.assert_close(update["weights"], wanted, rtol=0, atol=0)
        assert len(update["buckets"]) > 2
        embeddings.add(wanted["lm_head.weight"].sum().item())
    assert len(embeddings) == 4


def test_when_the_rollout_wakes_the_steps_have_left_nothing_on_the_cards(grpo, home):
    for rank in 0, 1:
        before_any_step, *later = map(int, (home / f"held_{rank}").read_text().split())
        assert later == [before_any_step] * 3


def test_the_sampler_and_the_actor_give_the_same_probabilities(grpo):
    print(grpo.column("training/rollout_probs_diff_max"), grpo.column("actor/entropy"))
    assert min(grpo.column("training/rollout_actor_probs_pearson_corr")) > 0.999
    assert max(grpo.column("training/rollout_probs_diff_max")) < 5e-3


def test_no_false_alarm_is_printed(grpo):
    assert not jobs.false_alarms(grpo.output)
