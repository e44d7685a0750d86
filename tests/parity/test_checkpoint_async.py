"""These run on a Megatron that has `megatron.training`, and so is 0.17 or later.

Reference: stock Megatron, which opens the checkpoint.
"""

import sys
import types

import pytest

from tests.support.checkpoints import assert_same, resume, train_during_a_save, without
from tests.support.gpt import Job
from tests.support.ranks import RankFailure, on_npu, on_reference


def test_a_save_needs_no_package_of_nvidias(tmp_path):
    loaded, saved = on_npu(train_during_a_save, tmp_path, training=True)[0]
    assert_same(loaded, saved)
    (stock,) = on_reference(resume, Job(batch=1), tmp_path, None, 1, training=True)
    assert_same(stock["start"]["weights"], saved["weights"])


def beside_nvidias_package(folder):
    sys.modules["nvidia_resiliency_ext"] = types.ModuleType("nvidia_resiliency_ext")
    return train_during_a_save(folder)


@pytest.mark.megatron(since="0.20", training=True)
def test_nvidias_writer_is_refused_with_the_fix(tmp_path):
    with pytest.raises(RankFailure, match=r"UnsupportedError.*Uninstall that package"):
        on_npu(beside_nvidias_package, tmp_path, training=True)


def test_off_it_asks_for_nvidias_package(tmp_path):
    call = without, "checkpoint_async", train_during_a_save, tmp_path
    with pytest.raises(RankFailure, match=r"ModuleNotFoundError.*nvidia-resiliency-ext"):
        on_npu(*call, training=True)
