"""Reference: stock Megatron without recomputation."""

import pytest
import torch

from tests.support.differential import Case, faults
from tests.support.gpt import start_megatron
from tests.support.rank import device
from tests.support.ranks import on_npu
from tests.support.releases import layer_specs

MLP = {"recompute_granularity": "selective", "recompute_modules": ["mlp"]}


@pytest.mark.feature("Recomputing an MLP with biases")
def test_every_gradient_matches():
    cases = [Case("gpt", spec, "sp", ours=MLP) for spec in layer_specs()]
    assert faults(cases) == [[]] * len(cases)


def bias_stays_a_leaf():
    from megatron.core import tensor_parallel

    start_megatron()
    x, bias = (torch.nn.Parameter(torch.ones(2, device=device())) for _ in range(2))
    tensor_parallel.checkpoint(lambda x: (x * 2, bias), False, x)
    return bias.is_leaf


@pytest.mark.megatron(until="0.16")
def test_off_the_bias_becomes_a_result_of_the_recomputation():
    assert on_npu(bias_stays_a_leaf) == [True]
    assert on_npu(bias_stays_a_leaf, disable=["recomputed_bias"]) == [False]
