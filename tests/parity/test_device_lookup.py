"""Reference: stock Megatron's answer for each backend."""

import os
import signal

import pytest
import torch

from tests.support.errors import error_of
from tests.support.rank import device
from tests.support.ranks import RankFailure, on_npu, on_reference


def every_way_of_calling(backend):
    from megatron.training.dist_signal_handler import get_device

    with pytest.MonkeyPatch.context() as patch:
        # The reference may have no NCCL, and upstream reads nothing of it but the name.
        if backend:
            patch.setattr(torch.distributed, "get_backend", lambda: backend)
        calls = [get_device(), get_device(None), get_device(1), get_device(local_rank=0)]
    return [str(found) for found in calls]


def test_hccl_is_answered_as_nccl_is():
    (upstream,) = on_reference(every_way_of_calling, "nccl", training=True)
    (ours,) = on_npu(every_way_of_calling, None, training=True)
    assert ours == [name.replace("cuda", "npu") for name in upstream]
    assert ours == ["npu", "npu", "npu:1", "npu:0"]


def with_backend(backend):
    from megatron.training.dist_signal_handler import get_device
    from torch.testing._internal.distributed.fake_pg import FakeStore

    options = {"store": FakeStore(), "rank": 0, "world_size": 1} if backend == "fake" else {}
    torch.distributed.init_process_group(backend, **options)
    return error_of(get_device) or str(get_device(1))


@pytest.mark.parametrize("backend", ["gloo", "fake"])
def test_other_backends_keep_upstreams_answer(backend):
    options = {"init": False, "training": True}
    assert on_npu(with_backend, backend, **options) == on_reference(
        with_backend, backend, **options
    )


def test_a_backend_for_each_device():
    assert on_npu(with_backend, "cpu:gloo,cuda:nccl", init=False, training=True) == ["npu:1"]


def signal_on_rank_one():
    from megatron.training.dist_signal_handler import DistributedSignalHandler

    with DistributedSignalHandler(signal.SIGTERM) as handler:
        if torch.distributed.get_rank() == 1:
            os.kill(os.getpid(), signal.SIGTERM)
        torch.distributed.all_reduce(torch.zeros(1, device=device()))
        return handler.signals_received()


def test_every_rank_learns_of_a_signal():
    ours = on_npu(signal_on_rank_one, world=2, training=True)
    assert ours == on_reference(signal_on_rank_one, world=2, training=True) == [[0, 1]] * 2


def test_off_the_handler_raises():
    with pytest.raises(RankFailure, match="RuntimeError") as failure:
        on_npu(signal_on_rank_one, training=True, disable=["device_lookup"])
    assert failure.value.errors[0].rpartition(", in ")[2].startswith("get_device\n")
