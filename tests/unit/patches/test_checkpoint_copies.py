"""Compared with the values that the ranks hold. More cases are in test_checkpoint_conversion.py."""

import pytest
import torch
import torch.distributed as dist

from tests.support.errors import error_of
from tests.support.fsdp import save
from tests.support.ranks import on_npu


def save_unequal(folder):
    from npu_adapter.checkpoint import to_megatron

    state = {"seen": torch.tensor([dist.get_rank()])}
    return error_of(save, to_megatron(state), folder)


@pytest.mark.feature("to_megatron: unequal copies are refused")
def test_a_value_that_differs_by_rank_is_refused(tmp_path):
    for refusal in on_npu(save_unequal, tmp_path, world=2):
        assert "seen differs between the ranks" in refusal
