"""A save that cannot finish fails loudly, and a load that does not fit changes nothing."""

import copy
import os
import shutil
import signal

import pytest
import torch
import torch.distributed as dist

from tests.support.checkpoints import (
    BY_BUCKET,
    BY_MODEL,
    Resumable,
    assert_same,
    async_queue,
    failed_save,
    failure_of,
    optimizer_state,
    resume,
    save_midway,
)
from tests.support.gpt import Job
from tests.support.ranks import on_npu

REPLICATED = Job(batch=2, dtype=torch.float16)
SHARDED = REPLICATED.but(distributed_optimizer=True, dropout=0.1)
EXPERTS = SHARDED.but(config={"num_moe_experts": 2, "expert_model_parallel_size": 2})
MODES = ["synchronous", "asynchronous"]


@pytest.fixture(scope="module")
def good(tmp_path_factory):
    """A checkpoint of two ranks, and the run that went on from it."""
    folder = tmp_path_factory.mktemp("good")
    return folder, on_npu(
        save_midway, SHARDED, folder, BY_BUCKET, 2, 1, world=2, deterministic=True
    )


def kill_in_mid_write(folder):
    rank = os.getpid()

    def die_before_the_file_is_whole(descriptor):
        os.ftruncate(descriptor, 10)
        os.kill(rank, signal.SIGKILL)
        os._exit(1)

    os.fsync = die_before_the_file_is_whole


def fill_the_disk(folder):
    from npu_adapter.mcore.saving.drafts import Draft

    begin = Draft.__init__

    def begin_on_a_full_disk(self, *args, **kwargs):
        begin(self, *args, **kwargs)
        for number in range(2):
            (self.path / f"__1_{number}.distcp").symlink_to("/dev/full")

    Draft.__init__ = begin_on_a_full_disk


def go_on_and_save(last, folder, fault, mode):
    run = Resumable(SHARDED)
    run.load(last, BY_BUCKET)
    run.run(1)
    if dist.get_rank() == 1:
        fault(folder)
    if mode == "synchronous":
        return run.save(folder, BY_BUCKET)
    saves = async_queue(persistent=mode == "persistent")
    saves.schedule_async_request(run.save(folder, BY_BUCKET, async_sharded_save=True))
    return saves.close()


FAULTS = [
    *((kill_in_mid_write, mode, "died by signal 9") for mode in MODES),
    *((fill_the_disk, mode, "No space left on device") for mode in MODES),
    pytest.param(fill_the_disk, "persistent", "No space left", marks=pytest.mark.slow),
]


@pytest.mark.parametrize(("fault", "mode", "cause"), FAULTS)
@pytest.mark.deterministic
def test_a_failed_save_is_loud_and_the_last_one_still_resumes(fault, mode, cause, good, tmp_path):
    last, straight = good
    failed_save(cause, go_on_and_save, last, tmp_path, fault, mode)
    # Megatron takes a folder for a checkpoint only once these two are there.
    assert not (tmp_path / "metadata.json").exists() and not (tmp_path / ".metadata").exists()
    assert_same(on_npu(resume, SHARDED, last, BY_BUCKET, 1, world=2), straight)


def refusal(run, load, *args):
    """Return why a load failed, having seen that it left the optimizer as it was."""
    before = optimizer_state(run.optimizer)
    failure = failure_of(load, *args)
    assert_same(optimizer_state(run.optimizer), before)
    return failure


def refused_folder(job, folder, sharding):
    run = Resumable(job)
    run.run(1)
    failure = refusal(run, run.load, folder, sharding)
    run.run(1)
    return failure


def test_a_truncated_file(good, tmp_path):
    shutil.copytree(good[0], tmp_path, dirs_exist_ok=True)
    for file in tmp_path.glob("*.distcp"):
        os.truncate(file, file.stat().st_size - 100)
    for failure in on_npu(refused_folder, SHARDED, tmp_path, BY_BUCKET, world=2):
        assert ".distcp is truncated" in failure


def test_another_models_checkpoint(good):
    wider = SHARDED.but(config={"ffn_hidden_size": 128})
    for failure in on_npu(refused_folder, wider, good[0], BY_BUCKET, world=2):
        assert "shape mismatch" in failure


def other_groups(job, folder, sharding):
    """The tensors all fit, and Megatron would read them before it sees the groups."""
    run = Resumable(job)
    run.save(folder, sharding)
    run.run(2)
    run.optimizer.param_groups[0]["lr_mult"] = 0.1
    before = run.weights()
    failure = refusal(run, run.load, folder, sharding)
    assert_same(run.weights(), before)
    return failure


@pytest.mark.parametrize(
    ("job", "sharding"),
    [(SHARDED, BY_BUCKET), (SHARDED.but(dtype=torch.float32), BY_MODEL), (REPLICATED, None)],
    ids=["by bucket", "by model", "replicated"],
)
def test_other_parameter_groups(job, sharding, tmp_path):
    (failure,) = on_npu(other_groups, job, tmp_path, sharding)
    assert "parameter groups" in failure and "'lr_mult': 0.1" in failure
    assert "--no-load-optim" in failure


def refusals(run, saved, damages):
    run.run(1)
    found = {}
    for cause, damage in damages.items():
        damage(state := copy.deepcopy(saved))
        found[cause] = refusal(run, run.optimizer.load_state_dict, state)
    return found


def last(state):
    return state[max(state)]


def cut(tensors, name):
    tensors[name] = tensors[name].flatten()[:-1]


def damage_replicated_state(folder):
    run = Resumable(REPLICATED)
    run.run(1)
    damages = {
        "exp_avg_sq of parameter": lambda s: cut(last(s["optimizer"]["state"]), "exp_avg_sq"),
        "is missing": lambda s: s["optimizer"]["state"].popitem(),
        "step count is -1": lambda s: last(s["optimizer"]["state"]).update(step=-1),
        "parameters, where": lambda s: s["optimizer"]["param_groups"][1]["params"].pop(),
        "parameter groups": lambda s: s["optimizer"]["param_groups"].pop(),
        "master weights": lambda s: s["fp32_from_fp16_params"][1].pop(),
        "loss scaler lacks scale": lambda s: s["grad_scaler"].pop("scale"),
    }
    return refusals(run, copy.deepcopy(run.optimizer.state_dict()), damages)


def read_back(run, folder):
    from megatron.core import dist_checkpointing

    run.run(1)
    run.save(folder, BY_MODEL)
    return dist_checkpointing.load(run.sharded_state(BY_MODEL, True), str(folder))["optimizer"]


def damage_sharded_state(folder):
    run = Resumable(SHARDED)
    damages = {
        "exp_avg for a parameter": lambda s: last(s["param_state"]).pop("exp_avg"),
        "incomplete": lambda s: s["param_state"].popitem(),
        "Cannot load the optimizer": lambda s: cut(last(s["param_state"]), "exp_avg_sq"),
        "step count is nan": lambda s: s["optimizer"]["param_groups"][0].update(step=float("nan")),
        "parameter groups": lambda s: s["optimizer"]["param_groups"].pop(),
        "loss scaler lacks": lambda s: s["grad_scaler"].clear(),
    }
    return refusals(run, read_back(run, folder), damages)


def damage_the_last_of_a_chain(folder):
    run = Resumable(EXPERTS)
    damages = {"parameter groups": lambda s: s[1]["optimizer"]["param_groups"].clear()}
    return refusals(run, read_back(run, folder), damages)


@pytest.mark.parametrize(
    ("damage", "world"),
    [(damage_replicated_state, 1), (damage_sharded_state, 1), (damage_the_last_of_a_chain, 2)],
)
def test_a_damaged_state_is_refused_with_its_cause(damage, world, tmp_path):
    for failures in on_npu(damage, tmp_path, world=world):
        for cause, failure in failures.items():
            assert failure.startswith("CheckpointError") and cause in failure


def damage_the_gathered_file(file):
    run = Resumable(SHARDED)
    run.optimizer.save_parameter_state(file)
    settings = copy.deepcopy(run.optimizer.state_dict())
    settings["optimizer"]["param_groups"][0]["lr"] = 0.5
    run.run(3)

    def load_in_two_calls():
        run.optimizer.load_state_dict(settings)
        run.optimizer.load_parameter_state(file)

    def shorten_a_moment():
        state = torch.load(file)
        cut(next(iter(state[0].values())), "exp_avg_sq")
        torch.save(state, file)

    failures = []
    for damage in (shorten_a_moment, lambda: os.truncate(file, 5000), lambda: os.remove(file)):
        if dist.get_rank() == 0:
            damage()
        failures.append(refusal(run, load_in_two_calls))
    return failures


def test_every_rank_refuses_a_gathered_file_that_only_the_first_reads(tmp_path):
    for short, cut_off, gone in on_npu(damage_the_gathered_file, str(tmp_path / "o.pt"), world=2):
        assert "exp_avg_sq of buffer 0 has" in short
        assert "o.pt is truncated" in cut_off and "o.pt is missing" in gone
