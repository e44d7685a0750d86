"""Reference: the synchronous save, which is torch's own, and stock Megatron, which opens ours."""

import multiprocessing
import pickle
import time

import pytest
import torch
import torch.distributed as dist

from tests.support import arguments
from tests.support.checkpoints import (
    OnGpuCluster,
    Resumable,
    assert_same,
    async_queue,
    failure_of,
    resume,
)
from tests.support.gpt import Job
from tests.support.ranks import RankFailure, on_npu, on_reference

pytestmark = pytest.mark.megatron(since="0.20")

JOB = Job(batch=2, dtype=torch.bfloat16, distributed_optimizer=True)


def save_both_ways(folder, persistent):
    run, saves = Resumable(JOB), async_queue(persistent)
    run.run(1)
    run.save(folder / "now")
    weights = run.weights()
    request = run.save(folder / "later", async_sharded_save=True)
    run.run(1)
    number = saves.schedule_async_request(request)
    while not (finalized := saves.maybe_finalize_async_calls()):
        time.sleep(0.1)
    saves.close()
    assert finalized == [number] and not multiprocessing.active_children()
    return weights


@pytest.mark.parametrize(
    "persistent",
    [
        pytest.param(False, marks=pytest.mark.feature("Asynchronous saves on torch's writer")),
        pytest.param(True, marks=pytest.mark.slow),
    ],
)
def test_the_files_are_those_of_a_synchronous_save(persistent, tmp_path):
    weights, _ = on_npu(save_both_ways, tmp_path, persistent, world=2)
    (stock,) = on_reference(resume, JOB, tmp_path / "later", None, 1, OnGpuCluster)
    assert_same(stock["start"]["weights"], weights)
    now, later = (
        {f.name: f.read_bytes() for f in (tmp_path / n).iterdir()} for n in ("now", "later")
    )
    # It also holds the folder's name, and a random number for the save.
    ours, theirs = (pickle.loads(files.pop(".metadata")) for files in (later, now))
    assert ours.storage_data == theirs.storage_data
    assert ours.state_dict_metadata == theirs.state_dict_metadata
    assert later == now


def kill_the_worker_and_save_again(folder):
    run, saves = Resumable(JOB), async_queue(persistent=True)
    saves.schedule_async_request(run.save(folder / "lost", async_sharded_save=True))
    if dist.get_rank() == 1:
        (worker,) = multiprocessing.active_children()
        worker.kill()
    failure = failure_of(saves.maybe_finalize_async_calls, True)
    saves.schedule_async_request(run.save(folder / "next", async_sharded_save=True))
    saves.close()
    run.load(folder / "next")
    return failure


@pytest.mark.slow
def test_a_dead_worker_fails_the_save_on_every_rank_and_is_replaced(tmp_path):
    for failure in on_npu(kill_the_worker_and_save_again, tmp_path, world=2):
        assert "writer died before it had finished" in failure
    assert not (tmp_path / "lost/metadata.json").exists()


def save_the_optimizer_apart(folder):
    from megatron.core.dist_checkpointing.strategies.torch import TorchDistSaveShardedStrategy

    run, strategy = Resumable(JOB), TorchDistSaveShardedStrategy(separation_hint="optimizer")
    run.save(folder, sharded_strategy=strategy, async_sharded_save=True).execute_sync()
    run.load(folder)
    places = pickle.loads((folder / ".metadata").read_bytes()).storage_data
    return {
        (index.fqn.startswith("optimizer"), place.relative_path.startswith("optimizer"))
        for index, place in places.items()
    }


def test_hinted_keys_get_files_of_their_own(tmp_path):
    assert on_npu(save_the_optimizer_apart, tmp_path) == [{(True, True), (False, False)}]


def assumes_a_constant_structure():
    return arguments.validate("--ckpt-assume-constant-structure").ckpt_assume_constant_structure


def test_rank_0_says_that_plans_are_not_cached_and_the_flag_stays_on():
    found = on_npu(assumes_a_constant_structure, init=False, training=True)
    assert found == [True] and found.output.count("each save plans its files anew") == 1


def test_off_megatron_asks_for_nvidias_package(tmp_path):
    with pytest.raises(RankFailure, match=r"ModuleNotFoundError.*nvidia.resiliency.ext"):
        on_npu(save_the_optimizer_apart, tmp_path, disable=["checkpoint_writer"])
