"""The emulator's matmul-add keeps the card's limits."""

import pytest
import torch

from tests.unit.emulator.operators.limits import assert_each_raises, ones


@pytest.mark.emulated
def test_input_outside_the_limits_raises():
    def add(total, ends=(2, 4), dtype=torch.bfloat16, **options):
        x, ends = ones(4, 8, dtype=dtype), torch.tensor(ends, device="npu")
        return torch.ops.npu.npu_grouped_matmul_add_(total, x, x, ends, **options)

    assert add(ones(16, 8), (4, 4)).unique().tolist() == [1, 5]
    calls = {
        "x cannot be torch.float32": lambda: add(ones(16, 8), dtype=torch.float32),
        "must be float32": lambda: add(ones(16, 8).bfloat16()),
        "must be contiguous": lambda: add(ones(8, 16).t()),
        "one matrix for each group": lambda: add(ones(8, 8)),
        "does not fit x": lambda: add(ones(16, 8), (3, 1), group_list_type=1),
        "only x is transposed": lambda: add(ones(16, 8), transpose_x=False),
    }
    assert_each_raises(calls)
