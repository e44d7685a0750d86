"""Reference: stock Megatron on one rank."""

from unittest import mock

import pytest

from tests.support import gpt, specs
from tests.support.differential import Case, faults
from tests.support.errors import error_of
from tests.support.ranks import on_npu
from tests.support.releases import layer_specs

NORMS = {"qk_layernorm": True}
RECOMPUTED = {"recompute_granularity": "selective", "recompute_modules": ["mla_up_proj"]}


@pytest.mark.feature("MLA under tensor parallelism")
def test_every_gradient_is_that_of_one_rank():
    cases = [
        Case("mla", spec, layout, both={"qk_layernorm": norms}, ours={} if norms else RECOMPUTED)
        for spec in layer_specs()
        for layout in ("tp", "sp")
        for norms in (True, False)
    ]
    assert faults(cases) == [[]] * len(cases)


@pytest.mark.slow
def test_off_the_loss_is_right_and_gradients_are_not():
    cases = [Case("mla", "te", "tp", both=NORMS), Case("mla", "local", "sp", both=NORMS)]
    cases = [case for case in cases if case.spec in layer_specs()]
    for found in faults(cases, disable=["mla_gradients", "step_audit"]):
        assert any("linear_kv_down_proj" in fault for fault in found)
        assert not any(fault.startswith("loss") for fault in found)


def errors_on_a_newer_release():
    from npu_adapter.mcore.options import conditions

    newer = conditions.find_megatron()._replace(release=(0, 22))
    job = specs.MODELS["mla"]
    with mock.patch.object(conditions, "find_megatron", return_value=newer):
        return [error_of(gpt.transformer_config, job.but(tp=tp)) for tp in (1, 2)]


def test_on_an_unknown_release_tensor_parallelism_is_refused():
    alone, split = on_npu(errors_on_a_newer_release)[0]
    assert not alone and split.startswith("UnsupportedError") and "Megatron 0.21" in split
