"""Reference: the same job on a GPU with TransformerEngine, live or from its record."""

import math

import pytest

from tests.cuda import comparison, job
from tests.cuda.comparison import UNDER_PRETRAIN
from tests.cuda.jobs import JOBS, SAVED, ZERO
from tests.support.cuda import gpu_host, on_cuda
from tests.support.ranks import on_npu

pytestmark = pytest.mark.megatron(since="0.17", training=True)


@pytest.mark.parametrize("name", JOBS)
def test_losses_norms_and_gradients_are_the_gpus(name):
    comparison.check_job(on_cuda, name, JOBS[name])


@pytest.mark.parametrize("name", SAVED)
def test_a_gpus_checkpoint_resumes_with_the_gpus_losses(name):
    comparison.check_resume(on_cuda, name, SAVED[name])


@pytest.mark.parametrize("name", [name for name, flags in SAVED.items() if ZERO in flags])
def test_our_checkpoint_resumes_on_a_gpu_with_our_losses(name):
    """Of the other optimizers' checkpoints, FusedAdam takes only the weights."""
    flags, ours, files = SAVED[name], None, None
    if gpu_host():
        ((ours, files),) = on_npu(job.train_and_save, flags, **UNDER_PRETRAIN)
    (theirs,) = on_cuda(None, job.resume, flags, files, **UNDER_PRETRAIN)
    comparison.assert_same_steps(theirs, comparison.after_the_save(ours), flags)


@pytest.mark.slow
@pytest.mark.long
@pytest.mark.parametrize("name", JOBS)
def test_our_side_of_a_job_runs(name):
    """So that a GPU's time is not spent on jobs that have stopped working."""
    report = comparison.on_our_side(JOBS[name])[-1]
    assert report["gradients"] and math.isfinite(sum(report["losses"]))


@pytest.mark.slow
@pytest.mark.long
@pytest.mark.parametrize("name", SAVED)
def test_our_side_resumes_its_own_checkpoint(name):
    comparison.check_resume(lambda _, *call, **how: on_npu(*call, **how), name, SAVED[name])
