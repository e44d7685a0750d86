"""GRPO through verl's own trainer, with a Megatron actor and reference, all offloaded.

The rollout is not one of verl's: transformers_rollout.py samples on the CPU. It is also the
reference, since verl compares the actor's probabilities with the sampler's at every step.
"""

from pathlib import Path

import pytest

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
def grpo(tmp_path_factory, model):
    home = tmp_path_factory.mktemp("grpo")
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
        "trainer.val_before_train": False,
    }
    rollout = "tests.frameworks.verl.transformers_rollout"
    return jobs.run("main_ppo", home / "job", options, VERL_USE_EXTERNAL_MODULES=rollout)


def test_the_policy_moves_away_from_the_reference(grpo):
    assert all(0.01 < norm < 100 for norm in grpo.column("actor/grad_norm"))
    first, *later = grpo.column("actor/kl_loss")
    assert first < 1e-6 and len(later) == 2 and min(later) > 1e-2


def test_the_sampler_gets_each_steps_weights(grpo):
    print(grpo.column("training/rollout_probs_diff_max"), grpo.column("actor/entropy"))
    assert min(grpo.column("training/rollout_actor_probs_pearson_corr")) > 0.999
    assert max(grpo.column("training/rollout_probs_diff_max")) < 5e-3


def test_no_false_alarm_is_printed(grpo):
    assert not jobs.false_alarms(grpo.output)
