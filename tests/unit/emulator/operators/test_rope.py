"""The emulator's rotary embedding keeps the card's limits."""

import pytest
import torch

from tests.unit.emulator.operators.limits import assert_each_raises, ones


@pytest.mark.emulated
def test_input_outside_the_limits_raises():
    rotate, x, r = torch.ops.npu.npu_rotary_mul, ones(4, 2, 3, 8), ones(4, 1, 1, 8)
    calls = {
        "[-1, 1]": lambda: rotate(x, r * 1.5, r),
        "below 896": lambda: rotate(*[ones(1, 1, 1, 896)] * 3),
        "(interleave) does not take": lambda: rotate(x, x, x, "interleave"),
    }
    assert_each_raises(calls)
