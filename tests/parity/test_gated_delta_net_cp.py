"""Reference: stock Megatron on one rank."""

import pytest

from tests.support.differential import Case, faults

pytestmark = pytest.mark.megatron(since="0.18", until="0.18")

RING = Case(model="delta net", layout="ring")


@pytest.mark.feature("Gated delta net")
def test_it_trains_beside_attention_in_a_ring():
    assert faults([RING]) == [[]]


@pytest.mark.slow
def test_off_it_cannot_be_built():
    ((error,),) = faults([RING], disable=["gated_delta_net_cp"])
    assert "unexpected keyword argument 'cp_comm_type'" in error
