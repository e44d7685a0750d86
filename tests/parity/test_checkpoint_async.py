"""These run on a Megatron that has `megatron.training`, and so is 0.17 or later."""

import torch

from tests.support.checkpoints import async_queue, without
from tests.support.errors import error_of
from tests.support.rank import device, megatron_release
from tests.support.ranks import compared_with, on_npu


def save_with_the_default_strategy(folder):
    from megatron.core import dist_checkpointing

    def state(fill):
        weight = torch.full((4,), fill, device=device())
        return {"w": dist_checkpointing.ShardedTensor.from_rank_offsets("w", weight)}

    request = dist_checkpointing.save(state(3.0), str(folder), async_sharded_save=True)
    saves = async_queue()
    saves.schedule_async_request(request)
    saves.close()
    assert dist_checkpointing.load(state(0.0), str(folder))["w"].tolist() == [3.0] * 4


def start_of_training():
    from megatron.training import async_utils

    if megatron_release() >= (0, 20):
        return async_utils.init_persistent_async_worker(0)
    assert async_utils.get_async_strategy("nvrx")[0] == "mcore"
    return None


def outcomes(folder):
    errors = error_of(start_of_training), error_of(save_with_the_default_strategy, folder)
    return megatron_release(), errors


def test_an_asynchronous_save_works_or_is_refused_with_the_cure(tmp_path):
    compared_with("the tensors that were saved")
    ((release, errors),) = on_npu(outcomes, tmp_path, training=True)
    if release < (0, 20):
        assert errors == (None, None)
    else:
        assert all("UnsupportedError" in e and "drop --async-save" in e for e in errors)


def test_off_it_asks_for_nvidias_package(tmp_path):
    ((_, errors),) = on_npu(without, "checkpoint_async", outcomes, tmp_path, training=True)
    assert all("ModuleNotFoundError" in e and "nvidia" in e for e in errors)
