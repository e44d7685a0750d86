"""What reaches HCCL from the real wheel, on a rank whose card is not its global rank.

ci/contract_cann.c keeps HCCL's rule that a group call ends in the thread where it began.
"""

import json
import os
import subprocess
import sys

import pytest

from tests.support.ranks import ROOT, clean_env

SEND, RECEIVE = 0, 1


def transfer(card):
    import npu_adapter  # noqa: F401  # isort: skip
    import ctypes
    import datetime

    import torch
    import torch.distributed as dist
    from megatron.core.pipeline_parallel.p2p_communication import _batched_p2p_ops
    from torch_npu.distributed import distributed_c10d

    from npu_adapter.parallel.context.ring import _Ring

    # The stand-ins have no version. 2.13 and 2.10 keep it under these names.
    vars(distributed_c10d).update(_CANN_VERSION=True, cann_version="9.0.0")
    torch.npu.set_device(card)
    hours = datetime.timedelta(hours=2)
    dist.init_process_group("hccl", store=dist.HashStore(), rank=0, world_size=2, timeout=hours)
    _Ring(dist.group.WORLD, None, 0, None, None).hop(torch.empty(5, device="npu"))()
    for work in _batched_p2p_ops(
        tensor_send_prev=None,
        tensor_recv_prev=None,
        tensor_send_next=torch.empty(6, device="npu"),
        tensor_recv_next=torch.empty(7, device="npu"),
        group=dist.group.WORLD,
        prev_pipeline_rank=1,
        next_pipeline_rank=1,
    ):
        work.wait()
    torch.npu.synchronize()
    cann = ctypes.CDLL("libascendcl.so")
    transfers = (ctypes.c_int64 * 3 * 4).in_dll(cann, "stand_in_transfers")
    limit = ctypes.c_uint32.in_dll(cann, "stand_in_wait_timeout").value
    print(json.dumps([[list(row) for row in transfers], limit]), flush=True)
    os._exit(0)


def run(card, **env):
    command = [sys.executable, "-m", "tests.contract.test_transfers", str(card)]
    env = clean_env(**env)
    return subprocess.run(command, cwd=ROOT, env=env, capture_output=True, text=True, timeout=300)


@pytest.mark.parametrize(
    ("card", "off", "seconds"), [(3, "", 7200), (0, "hccl", 1866)], ids=["patched", "own card"]
)
def test_the_ring_and_the_pipeline_and_the_timeout_reach_hccl(card, off, seconds):
    result = run(card, NPU_ADAPTER_DISABLE=off)
    assert result.returncode == 0, result.stderr[-4000:]
    transfers, limit = json.loads(result.stdout.splitlines()[-1])
    assert transfers == [[SEND, 5, 1], [RECEIVE, 5, 1], [SEND, 6, 1], [RECEIVE, 7, 1]]
    assert limit == seconds


def test_without_the_patch_another_card_aborts():
    result = run(3, NPU_ADAPTER_DISABLE="hccl")
    assert result.returncode and "hcclGroupEnd" in result.stderr


if __name__ == "__main__":
    transfer(int(sys.argv[1]))
