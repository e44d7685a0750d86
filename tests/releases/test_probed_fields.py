"""A field that the adapter reads only where it exists must exist in some release."""

import importlib.util
from pathlib import Path

import pytest

from npu_adapter.patching.releases import format_release
from tests.support.probed_fields import fields_of, probed, probed_in, recorded
from tests.support.ranks import training_path
from tests.support.releases import installed_version, release_of

#: Asked of a config that is not Megatron's.
OF_OTHERS = {
    *("model_type", "mlp_layer_types", "n_group", "text_config", "topk_group"),  # Hugging Face's
    "model_config",  # Of the copy that tp_2d gives to Megatron's layers
    "rlhf_type",  # ms-swift's
    "is_planned",  # The planner sets it.
}


@pytest.fixture(scope="module")
def fields_here():
    roots = importlib.util.find_spec("megatron").submodule_search_locations
    return fields_of(Path(next(iter(roots))))


def test_every_probed_field_exists_in_some_release(fields_here):
    asked = probed()
    assert {"tp_comm_overlap", "cache_mla_latents", *OF_OTHERS} <= set(asked)
    known = {*recorded(), *fields_here, *OF_OTHERS}
    if beside := training_path():
        known |= fields_of(beside / "megatron")
    unknown = {name: places for name, places in asked.items() if name not in known}
    assert not unknown, "Correct the names, or rewrite the record: tests/support/probed_fields.py"


@pytest.mark.feature("The config fields that the adapter reads are as recorded")
def test_the_record_is_true_of_this_release(fields_here):
    release, record = format_release(release_of(installed_version())), recorded()
    assert {name for name in record if release in record[name]} == fields_here & set(record)


def test_each_way_to_probe_is_seen():
    source = """
LISTED = ("c", "d")
CONDITION = given("a")

def logic(self, args, weight):
    getattr(self.config, "b", False), getattr(weight, "main_grad", None)
    return any(hasattr(args, name) for name in LISTED)
"""
    assert sorted(probed_in(source)) == ["a", "b", "c", "d"]
