"""The emulator's grouped matmul keeps the card's limits."""

import pytest
import torch

from tests.unit.emulator.operators.limits import assert_each_raises, ones


@pytest.mark.emulated
def test_input_outside_the_limits_raises():
    def multiply(weights, ends=(2, 4), dtype=torch.int64):
        group_list = torch.tensor(ends, dtype=dtype, device="npu")
        options = {"group_list": group_list, "split_item": 3, "group_type": 0}
        return torch.ops.npu.npu_grouped_matmul([ones(4, 8)], weights, **options)

    stacked = [ones(2, 8, 8)]
    calls = {
        "must be int64": lambda: multiply(stacked, dtype=torch.int32),
        "covers 3 of 4": lambda: multiply(stacked, (2, 3)),
        "dense or transposed": lambda: multiply([ones(2, 8, 16)[..., ::2]]),
        "float32 needs a single weight": lambda: multiply([ones(8, 8)] * 2),
        "at most 128": lambda: multiply([ones(8, 8)] * 129),
    }
    assert_each_raises(calls)
