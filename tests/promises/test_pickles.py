"""Layers that a release pickled whole still load, and compute the same."""

import subprocess
import sys

import pytest
import torch

from npu_adapter.old_names import MOVED
from tests.promises import layers
from tests.promises.recorded import RELEASES, on_same_megatron, saved_by
from tests.support.gpt import start_megatron
from tests.support.ranks import ROOT, clean_env, compared_with, npu_env, on_npu

ON_THEIR_MEGATRON = [pytest.param(name, marks=on_same_megatron(name)) for name in RELEASES]


def load_and_compare(folder, layout):
    start_megatron(**layers.LAYOUTS[layout])
    file = folder / f"layers-{layout}-{torch.distributed.get_rank()}.pt"
    saved = torch.load(file, weights_only=False)
    for name, (layer, inputs, (expected, keys)) in saved.items():
        # The load hooks run, with and without the entries that TransformerEngine adds.
        state = layer.state_dict()
        layer.load_state_dict(state)
        layer.load_state_dict({k: v for k, v in state.items() if "_extra_state" not in k}, False)
        found, found_keys = layers.results(layer, inputs)
        assert found_keys == keys, name
        torch.testing.assert_close(
            found, expected, rtol=1e-4, atol=1e-4, msg=f"{name}: {{}}".format
        )
    return len(saved)


@pytest.mark.parametrize("release", ON_THEIR_MEGATRON)
@pytest.mark.parametrize("layout", layers.LAYOUTS)
def test_outputs_and_gradients_are_the_same(release, layout):
    compared_with("what a release computed")
    assert all(on_npu(load_and_compare, saved_by(release), layout, world=2))


def python(script, *arguments, **env):
    command = [sys.executable, "-c", script, *arguments]
    return subprocess.check_output(command, env=clean_env(**env), text=True, timeout=240).strip()


@pytest.mark.parametrize("release", RELEASES)
def test_a_norm_loads_where_the_adapter_is_idle(release):
    script = """if True:
        import os, pickle, sys, torch
        if os.environ.get("NPU_ADAPTER_EMULATE"):  # The norms have always imported torch_npu.
            from npu_adapter import emulator
            emulator.start()
        norm = pickle.loads(pickle.dumps(torch.load(sys.argv[1], weights_only=False)))
        norm.load_state_dict(norm.state_dict())
        x = torch.randn(3, 8)
        torch.testing.assert_close(norm(x), torch.rms_norm(x, [8], norm.weight, norm.eps))
        print(*norm.state_dict())"""
    keys = python(script, saved_by(release) / "norm.pt", NPU_ADAPTER="0", **npu_env())
    assert keys == "weight _extra_state"


@pytest.mark.parametrize("old", ["layers.norm", "parallel.tp_2d.grid"])
def test_an_old_module_can_be_the_first_import_and_loads_nothing_yet(old):
    script = """if True:
        import sys
        __import__(sys.argv[1])
        assert not hasattr(sys.modules[sys.argv[1]], "__file__")
        print({"torch", "megatron", "npu_adapter.mcore.layers"} & set(sys.modules))"""
    assert python(script, f"npu_adapter.{old}", NPU_ADAPTER="0") == "set()"


def resolve_old_names():
    modules = {old: sys.modules[f"npu_adapter.{old}"] for old in MOVED}
    return [callable(getattr(modules[old], name)) for old in MOVED for name in MOVED[old]]


def test_every_old_name_resolves():
    assert all(on_npu(resolve_old_names, init=False)[0])


def test_no_old_module_hides_a_real_one():
    paths = [ROOT / "npu_adapter" / old.replace(".", "/") for old in MOVED]
    files = [file for path in paths for file in (path.with_suffix(".py"), path / "__init__.py")]
    assert not [file for file in files if file.exists()]
