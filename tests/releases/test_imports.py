"""Every module of the Megatron under test, and every part of torch.cuda that it names."""

import importlib
import re
import sys
import warnings
from pathlib import Path

import pytest

from npu_adapter.translation import exemptions
from tests.support.errors import error_of
from tests.support.ranks import on_npu

# Reached only by options that ask for NVIDIA's telemetry, profiler or graph runtime.
NO_COUNTERPART = {"_sleep", "check_error", "clock_rate", "power_draw", "profiler", "temperature"}


def megatron_files():
    root = Path(sys.modules["megatron.core"].__file__).parents[1]
    return {
        ".".join(path.relative_to(root.parent).with_suffix("").parts): path
        for path in sorted(root.rglob("*.py"))
        if path.stem not in ("__main__", "setup") and "docs" not in path.parts
    }


def import_everything():
    import torch

    import npu_adapter

    warnings.simplefilter("ignore")
    errors = {}
    assert not torch.npu.is_initialized(), "importing megatron.core initialised the device"
    for name in megatron_files():
        if error := error_of(importlib.import_module, name.removesuffix(".__init__")):
            errors[name] = error
        assert not torch.npu.is_initialized(), f"importing {name} initialised the device"
    waiting = [record for record in npu_adapter.status() if record.state == "pending"]
    return errors, [record for record in waiting if "megatron." in record.reason]


@pytest.mark.slow
@pytest.mark.feature("Imports leave the device uninitialised")
def test_importing_every_module_fits_every_patch_and_leaves_the_device_alone():
    errors, pending = on_npu(import_everything, init=False)[0]
    needs_a_package = re.compile(r"ImportError|ModuleNotFoundError|Exception: Missing")
    assert {name: error for name, error in errors.items() if not needs_a_package.match(error)} == {}
    assert [error for error in errors.values() if "counterpart" in error] == []
    assert pending == []


def missing_from_the_namespace():
    from npu_adapter.translation.runtime import import_from_cuda

    named = re.compile(r"torch\.cuda\.(?:(?:amp|memory|nvtx|random)\.)?\w+")
    paths = {path for file in megatron_files().values() for path in named.findall(file.read_text())}
    missing = {path for path in paths if error_of(import_from_cuda, path)}
    return len(paths), {path.removeprefix("torch.cuda.") for path in missing}


@pytest.mark.feature("The `torch.cuda` names it uses are accounted for")
def test_what_megatron_names_in_torch_cuda_exists_or_is_known_not_to():
    named, missing = on_npu(missing_from_the_namespace, init=False)[0]
    assert named > 30
    assert missing - NO_COUNTERPART == set()


def module_names():
    return list(megatron_files())


@pytest.mark.megatron(since="0.21")
def test_the_translators_exceptions_name_modules_that_exist():
    (modules,) = on_npu(module_names, init=False)
    assert set(exemptions.LEFT) <= set(modules)
    assert {name.rpartition(".")[2] for name in modules} >= exemptions.TRITON_MODULES
