"""The adapter on the real wheel, the way a user's script meets it."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

from tests.support.ranks import clean_env, training_path


@pytest.fixture(
    scope="module",
    params=sorted({"", str(training_path() or "")}),
    ids=lambda path: Path(path).name or "installed",
)
def report(request, tmp_path_factory):
    """Once with the installed Megatron, and once more if that lacks megatron.training."""
    folder = tmp_path_factory.mktemp("script")
    env = clean_env(NPU_ADAPTER_ENABLE="all", PYTHONPATH=request.param)
    del env["TORCH_DEVICE_BACKEND_AUTOLOAD"]
    command = [sys.executable, Path(__file__).with_name("user_script.py"), folder / "report"]
    run = subprocess.run(command, cwd=folder, env=env, capture_output=True, text=True, timeout=300)
    assert run.returncode == 0, run.stderr[-6000:]
    return {**json.loads((folder / "report").read_text()), "stderr": run.stderr}


def test_activates_on_the_wheel(report):
    assert f"8 NPUs, torch_npu {os.environ['CONTRACT_VERSION']}" in report["stderr"]
    assert not report["emulator loaded"]


def test_imports_leave_the_device_alone(report):
    assert report["initialised"] == {"adapter": False, "Megatron": False, "set_device": True}


def test_every_patch_applies(report):
    unapplied = {
        name: why for name, (state, why) in report["patches"].items() if state != "applied"
    }
    # Muon's package is not installed here.
    assert unapplied.pop("muon").endswith(("emerging_optimizers", "nothing for it to do"))
    expected = "nothing for it", "off by default"
    assert {n: why for n, why in unapplied.items() if not any(e in why for e in expected)} == {}
    assert not {"megatron_source", "hccl", "rng_state", "norm"} & set(unapplied)


def test_cuda_calls_reach_the_device(report):
    assert report["devices"] == ["npu:1"] * 4
    assert report["cuda is available"] == [[True, True], [False, False]]
    assert report["forwarded calls that failed"] == {}


def test_gelu_reaches_the_kernels_that_heed_its_form(report):
    exact = [{"approximate": "none"}]
    assert report["gelu"] == {"npu_gelu": exact, "npu_gelu_backward": exact}
    assert "Overriding" not in report["stderr"]


def test_groups_are_hccl(report):
    assert report["backends"] == ["hccl"] * 3
    assert report["group timeout"] == 45 * 60


def test_the_rng_tracker_drives_the_real_generators(report):
    # Megatron seeds the tensor-parallel state with the seed plus 2718.
    assert report["seeds"] == [[7, 2725, 7]] * 2
    assert report["offsets"] == [[0, 8]] * 2
