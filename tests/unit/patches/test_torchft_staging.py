"""What a healing replica receives.

Compared with torchft without the patch.
"""

from datetime import timedelta

import pytest
import torch

from tests.support.fault_tolerance import QUIET, join, needs_torchft, start_lighthouse
from tests.support.ranks import on_npu

pytestmark = needs_torchft


def serve_and_fetch():
    lighthouse, address = start_lighthouse()
    ft, model, _ = join(address)
    manager, timeout = ft._manager, timedelta(seconds=60)
    transport = manager._checkpoint_transport
    # The two calls that torchft makes, on the healthy and on the healing side.
    transport.send_checkpoint([1], 3, manager._manager_state_dict(), timeout)
    received = transport.recv_checkpoint(0, transport.metadata(), 3, timeout)
    (shard,) = filter(torch.is_tensor, received["user"]["default"]["model"]["weight"].values())
    del lighthouse
    return shard.device.type, shard, model.weight.full_tensor()


@pytest.mark.parametrize(("off", "device"), [([], "cpu"), (["torchft_staging"], "npu")])
def test_state_arrives_on_the_host_and_not_on_the_senders_card(off, device):
    ((arrived_on, received, sent),) = on_npu(serve_and_fetch, env=QUIET, disable=off)
    assert arrived_on == device
    assert torch.equal(received, sent)
