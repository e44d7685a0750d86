"""The emulator's token permutation keeps the card's limits."""

import pytest
import torch

from tests.unit.emulator.operators.limits import assert_each_raises, ones


@pytest.mark.emulated
def test_input_outside_the_limits_raises():
    permute, unpermute = torch.ops.npu.npu_moe_token_permute, torch.ops.npu.npu_moe_token_unpermute
    tokens, experts = ones(4, 8, dtype=torch.bfloat16), ones(4, 1, dtype=torch.int64)
    calls = {
        "bfloat16 only": lambda: permute(tokens.float(), experts),
        "padded_mode": lambda: permute(tokens, experts, padded_mode=True),
        "must be int32": lambda: unpermute(tokens, experts[:, 0]),
        "the tokens' dtype": lambda: unpermute(tokens, experts[:, 0].int(), ones(4, 1)),
    }
    assert_each_raises(calls)
