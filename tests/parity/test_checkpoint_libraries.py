"""Reference: the uninterrupted run, ours and stock Megatron's."""

import numpy
import pytest
from packaging.version import Version

from tests.support.checkpoints import assert_same, resume, save_midway, without
from tests.support.gpt import Job, train
from tests.support.ranks import RankFailure, on_npu, on_reference
from tests.support.runs import assert_same_run

pytestmark = pytest.mark.megatron(until="0.15")

JOB = Job(batch=1, distributed_optimizer=True)
FLATTENED = "fully_sharded_model_space"


def patch_state():
    import npu_adapter

    assert hasattr(numpy, "product") == (Version(numpy.__version__).major < 2)
    return next(s.state for s in npu_adapter.status() if s.name == "checkpoint_libraries")


def test_it_applies_to_old_releases_and_leaves_numpy_alone():
    assert on_npu(patch_state, init=False) == ["applied"]


@pytest.mark.deterministic
def test_a_run_resumes(tmp_path):
    straight = on_npu(save_midway, JOB, tmp_path, FLATTENED)
    assert_same(on_npu(resume, JOB, tmp_path, FLATTENED), straight)
    (stock,) = on_reference(train, JOB.but(steps=5))
    assert_same_run(straight[0], {measure: values[3:] for measure, values in stock.items()})


def save_on_numpy_2(folder):
    vars(numpy).pop("product", None)
    save_midway(JOB, folder, FLATTENED, 1, 1)


def test_off_it_cannot_save(tmp_path):
    with pytest.raises(RankFailure, match="no attribute 'product'"):
        on_npu(without, "checkpoint_libraries", save_on_numpy_2, tmp_path)
