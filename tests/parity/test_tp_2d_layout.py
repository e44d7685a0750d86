"""Reference: the uninterrupted run of stock Megatron on one rank."""

import pytest

from tests.support.checkpoints import BY_BUCKET, Resumable
from tests.support.errors import error_of
from tests.support.gpt import Job, train
from tests.support.ranks import on_npu, on_reference
from tests.support.runs import assert_same_run
from tests.support.tp_2d import fresh, job_2d

SMALL = {"batch": 1, "distributed_optimizer": True, "llama": False}


def across_layouts(folder, straight):
    jobs = {"1D": Job(tp=2, **SMALL), "2x1": job_2d(2, 1, **SMALL), "1x2": job_2d(1, 2, **SMALL)}
    for name in "1D", "1x2":
        run = fresh(jobs[name], Resumable)
        run.run(1)
        run.save(folder / name, BY_BUCKET)
        # 2x1 has the shards of 1D.
        for other, job in jobs.items():
            run = fresh(job, Resumable)
            error = error_of(run.load, folder / name, BY_BUCKET)
            if (name == "1x2") == (other == "1x2"):
                assert error is None
                assert_same_run(run.run(2), straight)
            else:
                assert "2D (tp_2d) with tp_y 2" in error and "fully_reshardable" in error


@pytest.mark.feature("2D: flat optimizer state of another grid is refused")
def test_flat_state_loads_only_into_the_same_shards(tmp_path):
    (stock,) = on_reference(train, Job(steps=3, **SMALL))
    straight = {measure: values[1:] for measure, values in stock.items()}
    on_npu(across_layouts, tmp_path, straight, world=2)
