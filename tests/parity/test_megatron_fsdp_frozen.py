"""Reference: stock Megatron on one rank, without FSDP."""

import pytest

from tests.parity.test_megatron_fsdp_gradients import DENSE, assert_as_stock, sharded


@pytest.mark.megatron(since="0.16")
@pytest.mark.feature("Megatron-FSDP with a frozen layer")
def test_a_frozen_projection_is_left_out_of_the_reduction():
    assert_as_stock(DENSE, [sharded(DENSE, "optim")])
