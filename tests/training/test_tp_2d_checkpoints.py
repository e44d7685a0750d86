"""Checkpoints of a 2D model: exact resume, and moves between layouts with the optimizer's state."""

import functools

import pytest

from tests.support.checkpoints import BY_BUCKET, BY_MODEL, Resumable, assert_same, carry_on
from tests.support.gpt import Job, checkpoint_metadata
from tests.support.ranks import compared_with, on_npu, on_reference
from tests.support.runs import assert_same_run
from tests.support.tp_2d import fresh, job_2d, shards_of, train_each, whole_tensors

# Gated, with biases and LayerNorm: every kind of shard at once.
MODEL = {"normalization": "LayerNorm", "add_bias_linear": True, "num_query_groups": 4}
SMALL = {"batch": 2, "micro_batch": 1}


def relay(jobs, folder):
    """Each layout takes over from the one before it, through a checkpoint, for two steps."""
    run = {"losses": [], "grad_norms": []}
    for index, job in enumerate(jobs):
        trainer = fresh(job)
        if index:
            trainer.load(folder / str(index - 1), BY_MODEL)
        for figure, values in trainer.run(2).items():
            run[figure] += values
        if index < len(jobs) - 1:
            trainer.save(folder / str(index), BY_MODEL)
    return run


@functools.cache
def uninterrupted(steps):
    return on_reference(train_each, {"": Job(config=MODEL, steps=steps, **SMALL)})[0][""]


@pytest.mark.slow
def test_the_distributed_optimizer_moves_from_1d_to_2d_and_back(tmp_path):
    jobs = [Job(tp=4, config=MODEL), job_2d(2, 2, MODEL), Job(tp=2, config=MODEL)]
    jobs = [job.but(distributed_optimizer=True, **SMALL) for job in jobs]
    for run in on_npu(relay, jobs, tmp_path, world=4):
        assert_same_run(run, uninterrupted(6))


@pytest.mark.slow
@pytest.mark.megatron(since="0.13")
@pytest.mark.parametrize("distributed", [False, True], ids=["replicated", "distributed"])
def test_state_moves_between_grids_and_specs(tmp_path, distributed):
    jobs = [job_2d(1, 2, MODEL, spec="te"), job_2d(2, 1, MODEL), Job(config=MODEL, spec="te")]
    jobs = [job.but(distributed_optimizer=distributed, **SMALL) for job in jobs]
    for run in on_npu(relay, jobs, tmp_path, world=2):
        assert_same_run(run, uninterrupted(6))


def save_midway(job, folder):
    trainer = fresh(job, Resumable)
    trainer.run(2)
    trainer.save(folder, BY_BUCKET)
    return shards_of(trainer.gpt), carry_on(trainer, 2)


def resume(job, folder):
    trainer = fresh(job, Resumable)
    trainer.load(folder, BY_BUCKET)
    return carry_on(trainer, 2)


def weights_in(job, folder):
    from megatron.core import dist_checkpointing

    gpt = fresh(job).gpt
    wanted = {"model": gpt.sharded_state_dict(metadata=checkpoint_metadata())}
    gpt.load_state_dict(dist_checkpointing.load(wanted, str(folder))["model"])
    return shards_of(gpt)


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    job = job_2d(2, 2, MODEL, dropout=0.1, distributed_optimizer=True, batch=1)
    folder = tmp_path_factory.mktemp("saved")
    ranks = on_npu(save_midway, job, folder, world=4, deterministic=True)
    return job, folder, *zip(*ranks, strict=True)


@pytest.mark.deterministic
def test_resume_with_dropout_is_exact(saved):
    compared_with("the uninterrupted run")
    job, folder, _, expected = saved
    assert_same(on_npu(resume, job, folder, world=4), expected)


def test_stock_megatron_loads_the_weights(saved):
    _, folder, shards, _ = saved
    loaded = on_reference(weights_in, Job(config=MODEL), folder)
    assert_same(whole_tensors(loaded), whole_tensors(shards))
