"""Reference: stock Megatron on one rank."""

import pytest

from tests.support.differential import Case, faults
from tests.support.releases import installed_version, layer_specs

UNINITIALISED = {"perform_initialization": False}
SPLIT = [Case("llama", spec, "tp", ours=UNINITIALISED) for spec in layer_specs()]
EXPERTS = [
    Case("moe", spec, "sp, whole experts", ours={"moe_grouped_gemm": grouped})
    for spec in layer_specs()
    for grouped in (False, True)
]


@pytest.mark.feature("Uninitialised weights, and experts with their own tensor parallel size")
def test_gradients_and_their_norm_are_those_of_one_rank():
    cases = [*SPLIT, *EXPERTS, Case("moe", "local", "sp", ours=UNINITIALISED | EXPERTS[1].ours)]
    if installed_version().startswith("0.12."):
        cases.remove(EXPERTS[0])  # There, a sequential expert reduces over the wrong group.
    assert faults(cases) == [[]] * len(cases)


@pytest.mark.megatron(since="0.13", until="0.17")
def test_off_the_norm_misses_a_share_and_experts_miss_a_replica():
    norm, experts = faults([SPLIT[0], EXPERTS[0]], disable=["parameter_marks"])
    assert [fault.partition(":")[0] for fault in norm] == ["gradient norm"]
    assert any("experts" in fault for fault in experts) and "Traceback" not in str(experts)
