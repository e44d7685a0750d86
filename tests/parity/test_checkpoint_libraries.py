"""Reference: the uninterrupted run."""

import numpy
import pytest

from tests.support.checkpoints import RELEASE, assert_same, resume, save_midway, without
from tests.support.gpt import Job
from tests.support.ranks import RankFailure, compared_with, on_npu

JOB = Job(batch=1, distributed_optimizer=True)
FLATTENED = "fully_sharded_model_space"


def patch_state():
    import npu_adapter

    assert hasattr(numpy, "product") == (int(numpy.__version__.split(".")[0]) < 2)
    return next(s.state for s in npu_adapter.status() if s.name == "checkpoint_libraries")


def test_it_applies_to_old_releases_and_leaves_numpy_alone():
    assert on_npu(patch_state, init=False) == ["applied" if RELEASE <= (0, 15) else "skipped"]


@pytest.mark.megatron(until="0.15")
def test_a_run_resumes(tmp_path):
    compared_with("the uninterrupted run")
    straight = on_npu(save_midway, JOB, tmp_path, FLATTENED)
    assert_same(on_npu(resume, JOB, tmp_path, FLATTENED), straight)


def save_on_numpy_2(folder):
    vars(numpy).pop("product", None)
    save_midway(JOB, folder, FLATTENED, 1, 1)


@pytest.mark.megatron(until="0.15")
def test_off_it_cannot_save(tmp_path):
    with pytest.raises(RankFailure, match="no attribute 'product'"):
        on_npu(without, "checkpoint_libraries", save_on_numpy_2, tmp_path)
