"""``npu-adapter exec``, as a user runs it."""

import os
import signal
import subprocess
import sys

import pytest

from npu_adapter.launch.startup.sitecustomize import ADAPTED
from npu_adapter.patching.catalogue import built_in_patches
from tests.support.command import npu_adapter
from tests.support.ranks import clean_env, has_npu

EXEC = ["exec"] if has_npu() else ["exec", "--emulate"]
COMMAND = [sys.executable, "-m", "npu_adapter", "exec"]


def python(program, *arguments, **env):
    return npu_adapter(*EXEC, sys.executable, "-c", program, *arguments, **env)


def test_a_grandchild_that_starts_with_megatron_is_adapted(tmp_path):
    script = tmp_path / "train.py"
    script.write_text(
        "import megatron.core.utils, torch, sys\n"
        "print(torch.ones(1).cuda().device, torch.__spec__.loader.__class__.__name__)\n"
        "print(megatron.core.utils.__npu_adapter__.__name__)"
    )
    result = npu_adapter(*EXEC, "sh", "-c", '"$0" "$1"; exit $?', sys.executable, script)
    expected = ["npu:0", "SourceFileLoader", "npu_adapter.translation.runtime"]
    assert result.stdout.split() == expected


def test_looking_for_torch_npu_costs_nothing_and_importing_it_first_works():
    result = python(
        "import importlib.util as u, sys\n"
        "print([bool(u.find_spec(name)) for name in ('torch', 'torch_npu', 'megatron')])\n"
        "print([name for name in ('torch', 'npu_adapter') if name in sys.modules])\n"
        "import torch_npu, torch\n"
        "print(torch_npu.npu is torch.npu, callable(torch_npu.npu_rms_norm))"
    )
    assert result.stdout.splitlines() == ["[True, True, True]", "[]", "True True"]


def test_a_package_that_is_named_for_translation_brings_the_adapter_in(tmp_path):
    (tmp_path / "mine.py").write_text("DEVICE = 'cuda'")
    env = {"PYTHONPATH": str(tmp_path), "NPU_ADAPTER_TRANSLATE": "mine"}
    assert python("import mine; print(mine.DEVICE)", **env).stdout == "npu\n"


def test_every_package_that_a_patch_rewrites_brings_the_adapter_in():
    assert {name.split(".")[0] for p in built_in_patches() for name in p.rewrites} <= ADAPTED


def test_the_users_sitecustomize_runs_once_even_under_two_execs(tmp_path):
    (tmp_path / "sitecustomize.py").write_text("import sys; sys.runs = getattr(sys, 'runs', 0) + 1")
    program = "import sitecustomize; print(sitecustomize.sys.runs, sitecustomize.__file__)"
    result = npu_adapter("exec", *COMMAND, sys.executable, "-c", program, PYTHONPATH=str(tmp_path))
    assert (result.stdout, result.stderr) == (f"1 {tmp_path / 'sitecustomize.py'}\n", "")


def test_arguments_and_status_are_the_commands():
    arguments = ["--emulate", "--", "-h", "a b", "", "$HOME"]
    result = python("import sys; print(sys.argv[1:]); sys.exit(7)", *arguments)
    assert (result.returncode, result.stdout) == (7, f"{arguments}\n")


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGPIPE])
def test_signals_reach_the_command(number):
    job = [*COMMAND, "sh", "-c", "echo ready; exec sleep 60"]
    with subprocess.Popen(job, env=clean_env(), stdout=subprocess.PIPE) as process:
        assert process.stdout.readline() == b"ready\n"
        process.send_signal(number)
        assert process.wait(30) == -number


def test_mistakes_are_told_before_anything_runs(tmp_path):
    (tmp_path / "train.py").touch()
    for arguments, env, status, message in [
        (["no-such-command"], {}, 127, "there is no command 'no-such-command'"),
        ([tmp_path / "train.py"], {}, 126, "Put its interpreter first"),
        (["true"], {"NPU_ADAPTER_DISABLE": "nrom"}, 2, "Did you mean norm?"),
        (["--emulate", "true"], {"NPU_ADAPTER": "0"}, 2, "turns the emulator off"),
    ]:
        result = npu_adapter("exec", *arguments, **env)
        assert result.returncode == status and message in result.stderr


def test_a_python_without_the_adapter_does_not_go_on_unadapted(tmp_path):
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", tmp_path / "other"], check=True)
    (tmp_path / "torch.py").touch()
    other = os.fspath(tmp_path / "other/bin/python")
    result = npu_adapter("exec", other, "-c", "print('fine'); import torch", cwd=tmp_path)
    assert result.stdout == "fine\n" and "npu_adapter is not installed" in result.stderr
