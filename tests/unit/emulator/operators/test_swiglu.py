"""The emulator's SwiGLU keeps the card's limits."""

import pytest
import torch

from tests.unit.emulator.operators.limits import assert_each_raises, ones


@pytest.mark.emulated
def test_input_outside_the_limits_raises():
    swiglu = torch.ops.npu.npu_swiglu
    calls = {
        "empty tensors": lambda: swiglu(ones(0, 8)),
        "non-contiguous": lambda: swiglu(ones(4, 8).t()),
        "even size": lambda: swiglu(ones(4, 7)),
    }
    assert_each_raises(calls)
