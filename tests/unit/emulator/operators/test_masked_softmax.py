"""The emulator's masked softmax keeps the card's limits."""

import pytest
import torch

from tests.unit.emulator.operators.limits import assert_each_raises, ones


@pytest.mark.emulated
def test_input_outside_the_limits_raises():
    softmax, x = torch.ops.npu.npu_scaled_masked_softmax, ones(4, 2, 3, 8)
    calls = {
        "multiples of 32": lambda: softmax(x, x.bool()),
        "fixed_triu_mask": lambda: softmax(x, x.bool(), 1, True),
    }
    assert_each_raises(calls)
