"""The stock operators that have kernels of the emulator's own keep the card's limits."""

import pytest
import torch

from tests.unit.emulator.operators.limits import assert_each_raises, ones


@pytest.mark.emulated
def test_input_outside_the_limits_raises():
    def adamw(moment):
        rates = {"lr": 0.1, "beta1": 0.9, "beta2": 0.9, "weight_decay": 0, "eps": 1e-8}
        lists = [ones(2)], [ones(2)], [moment], [ones(2)], [], [ones(1)]
        torch._fused_adamw_(*lists, **rates, amsgrad=False, maximize=False)

    adamw(ones(2))
    deep, index = ones(*[1] * 9), ones(1, dtype=torch.int64) - 1
    calls = {
        "the parameter's shape and dtype": lambda: adamw(ones(2).bfloat16()),
        "histc on an A2: it does not support torch.bfloat16": ones(2).bfloat16().histc,
        "at most 8 dimensions": lambda: deep.index_add_(0, index, deep.clone()),
        "below 2**31 rows": lambda: torch.ops.aten.embedding_dense_backward(
            ones(1, 0), index, 2**31, -1, False
        ),
    }
    assert_each_raises(calls)
