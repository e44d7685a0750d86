"""Reference: stock Megatron on one rank, whose parameters are never replaced."""

import pytest

from tests.support.differential import Case, faults
from tests.support.hybrids import MAMBA

pytestmark = pytest.mark.megatron(since="0.13")

LOADED = Case(pattern="M*", both=MAMBA, load="into new parameters")
SHARDED = Case(pattern="M*", both=MAMBA, wrapper="torch fsdp")


@pytest.mark.feature("Mamba-2 hybrid")
def test_new_parameters_are_read_and_trained():
    assert faults([LOADED]) == [[]]


@pytest.mark.slow
@pytest.mark.megatron(since="0.16")
def test_so_are_those_of_fsdp2():
    assert faults([SHARDED]) == [[]]


@pytest.mark.slow
@pytest.mark.long
@pytest.mark.megatron(since="0.16")
def test_off_both_go_wrong_in_silence():
    for found in faults([LOADED, SHARDED], disable=["mamba_parameters"]):
        assert any("A_log" in line and "off by" in line for line in found), found
