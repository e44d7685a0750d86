"""torchft's stream helpers on the NPU.

Compared with torchft without the patch.
"""

import pytest
import torch

from tests.support.errors import error_of
from tests.support.fault_tolerance import QUIET, join, needs_torchft, start_lighthouse
from tests.support.ranks import on_npu

pytestmark = needs_torchft


def observe():
    from torchft import utils

    default, side = torch.npu.current_stream(), torch.Stream()
    with utils.get_stream_context(side):
        switched = torch.npu.current_stream().stream_id == side.stream_id != default.stream_id
    with utils.get_stream_context(None):
        restored = torch.npu.current_stream() == default

    lighthouse, address = start_lighthouse()
    ft, model, _ = join(address)
    ft.begin_step()
    model(torch.ones(1, 2, device="npu")).sum().backward()
    waits = []
    stream_class, synchronize = type(default), type(default).synchronize
    stream_class.synchronize = lambda stream: (waits.append(stream), synchronize(stream))
    committed = ft.commit()
    del lighthouse
    return {
        "switched": switched,
        "restored": restored,
        "commit waited": committed and waits == [default],
        "event": error_of(utils.record_event),
    }


@pytest.mark.parametrize("on", [True, False], ids=["on", "off"])
def test_only_with_the_patch_does_torchft_use_the_npus_streams(on):
    # cuda_calls would forward the event, so it is off both times.
    off = ["cuda_calls"] if on else ["cuda_calls", "torchft_streams"]
    (seen,) = on_npu(observe, env=QUIET, disable=off)
    assert seen["restored"]
    assert (seen["switched"], seen["commit waited"], seen["event"] is None) == (on, on, on)
