"""What the FSDP2 helpers do to the process: its shutdown, and the packages that they load."""

import os
import signal
import socket
import sys

import pytest
import torch
import torch.distributed as dist

from tests.support.errors import error_of
from tests.support.fsdp import Toy, sharded, train, unsharded
from tests.support.ranks import npu_env, on_bare_torch, on_npu


def interrupted_shutdown():
    from npu_adapter.parallel import shutdown

    destroy = dist.destroy_process_group

    def interrupted():
        os.kill(os.getpid(), signal.SIGINT)
        destroy()

    dist.destroy_process_group = interrupted
    signal.signal(signal.SIGINT, signal.default_int_handler)
    with pytest.raises(KeyboardInterrupt):
        shutdown()
    shutdown()
    return dist.is_initialized(), signal.getsignal(signal.SIGINT) is signal.default_int_handler


def test_ctrl_c_takes_effect_only_after_the_shutdown():
    assert on_npu(interrupted_shutdown) == [(False, True)]


def without_megatron_or_torchft(store):
    sys.modules.update(megatron=None, torchft=None)
    import npu_adapter  # noqa: F401

    ours = ("parallel.fsdp", "parallel.fault_tolerance", "checkpoint")
    loaded = [name for name in ours if f"npu_adapter.{name}" in sys.modules]
    from npu_adapter import checkpoint, parallel

    too_early = error_of(parallel.build_mesh)
    torch.npu.set_device(0)
    dist.init_process_group("hccl", init_method=store.as_uri(), rank=0, world_size=1)
    model, mesh = sharded(Toy())
    own = socket.create_server(("127.0.0.1", 0))
    address = f"http://127.0.0.1:{own.getsockname()[1]}"
    errors = [
        too_early,
        error_of(checkpoint.to_megatron, {}),
        error_of(parallel.FaultTolerance, model, None, mesh, lighthouse=address),
        error_of(getattr, parallel, "ProcessGroupHCCL"),
    ]
    off = parallel.FaultTolerance(model, None, mesh)
    off.begin_step()
    state = off.average_loss(torch.tensor(3.0)).item(), off.commit(), off.step, off.data_share()
    off.shutdown()
    return loaded, train(model, mesh), state, errors, "transformers" in sys.modules


def test_needs_neither_megatron_nor_torchft_and_loads_only_on_use(tmp_path):
    ((loaded, figures, state, errors, transformers),) = on_bare_torch(
        without_megatron_or_torchft, tmp_path / "store", env=npu_env()
    )
    assert (loaded, figures, transformers) == ([], unsharded(), False)
    assert state == (3.0, True, 1, (0, 1))
    extra = "pip install 'npu_adapter[fault-tolerance]'"
    cures = ["init_process_group('hccl')", "pip install megatron-core", extra, extra]
    for cure, error in zip(cures, errors, strict=True):
        assert error.startswith("AdapterError") and cure in error
