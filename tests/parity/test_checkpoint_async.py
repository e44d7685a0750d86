"""These run on a Megatron that has `megatron.training`, and so is 0.17 or later.

Reference: the uninterrupted run.
"""

import pytest

from tests.support.checkpoints import assert_same, train_during_a_save, without
from tests.support.pretrain import PLAIN, pretrain
from tests.support.ranks import RankFailure, compared_with, on_npu


@pytest.mark.megatron(until="0.19", training=True)
def test_megatrons_own_writer_saves(tmp_path):
    compared_with("the uninterrupted run")
    assert_same(*on_npu(train_during_a_save, tmp_path, training=True)[0])


@pytest.mark.megatron(since="0.20", training=True)
def test_a_save_is_refused_with_the_cure(tmp_path):
    with pytest.raises(RankFailure, match=r"UnsupportedError.*Save synchronously"):
        on_npu(train_during_a_save, tmp_path, training=True)


@pytest.mark.megatron(since="0.20", training=True)
def test_pretrain_is_refused_before_it_builds_anything(tmp_path):
    flags = [*PLAIN.split(), "--async-save", "--use-persistent-ckpt-worker"]
    with pytest.raises(RankFailure, match=r"UnsupportedError.*drop --async-save") as failure:
        pretrain(tmp_path, [*flags, "--save", tmp_path / "saved", "--save-interval", 2])
    assert "in initialize_megatron" in failure.value.errors[0]


def test_off_it_asks_for_nvidias_package(tmp_path):
    call = without, "checkpoint_async", train_during_a_save, tmp_path
    with pytest.raises(RankFailure, match=r"ModuleNotFoundError.*nvidia-resiliency-ext"):
        on_npu(*call, training=True)
