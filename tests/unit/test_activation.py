"""What ``import npu_adapter`` does, and does not do, to a process."""

import importlib
import multiprocessing
import runpy
import subprocess
import sys

import pytest

from tests.support.errors import error_of
from tests.support.ranks import RankFailure, clean_env, npu_env, on_bare_torch, on_npu


def python(program, *args, **env):
    command = [sys.executable, "-c", program, *args]
    return subprocess.run(
        command, env=clean_env(**env), capture_output=True, text=True, timeout=120
    )


def pretend_torch_npu(folder, body, version="2.10.0.post4", torch_version="2.10.0+cpu"):
    """Write the least of torch and torch_npu that activation looks at."""
    (folder / "torch.py").write_text(f"__version__ = {torch_version!r}\n")
    (folder / "torch_npu.py").write_text(f"__version__ = {version!r}\n{body}\n")
    for name, number in ("torch", torch_version), ("torch_npu", version):
        (folder / f"{name}-{number}.dist-info").mkdir()
        (folder / f"{name}-{number}.dist-info/METADATA").write_text(
            f"Name: {name}\nVersion: {number}\n"
        )
    return {"PYTHONPATH": str(folder)}


NO_DEVICE = "class npu:\n    device_count = lambda: 0"
REPORT = "import npu_adapter; print({(r.state, r.reason) for r in npu_adapter.status()})"


def test_without_torch_npu_nothing_changes_and_nothing_is_loaded():
    result = python(
        "import sys\n"
        "import importlib.util as util; find = util.find_spec\n"
        "util.find_spec = lambda name: None if name == 'torch_npu' else find(name)\n"
        "hooks = list(sys.meta_path)\n"
        + REPORT
        + "\nprint(sys.meta_path == hooks, {'torch', 'torch_npu', 'megatron'} & set(sys.modules))"
    )
    assert result.stdout.splitlines()[1] == "True set()"
    assert "('skipped', 'no NPU: torch_npu is not installed')" in result.stdout
    assert result.stderr == ""


def test_torch_npu_without_a_device_is_left_alone(tmp_path):
    assert "sees no device" in python(REPORT, **pretend_torch_npu(tmp_path, NO_DEVICE)).stdout


@pytest.mark.parametrize("body", [NO_DEVICE, "raise ImportError('undefined symbol')"])
def test_a_mismatched_pair_names_one_that_matches(tmp_path, body):
    error = python(REPORT, **pretend_torch_npu(tmp_path, body, torch_version="2.13.0")).stderr
    assert "torch_npu==2.13.* for this torch, or torch==2.10.0 for this torch_npu" in error


def test_missing_cann_says_to_source_it(tmp_path):
    env = pretend_torch_npu(tmp_path, "raise ImportError('libhccl.so: cannot open')")
    last_lines = "".join(python(REPORT, **env).stderr.splitlines()[-2:])
    assert "libhccl.so" in last_lines
    assert "set_env.sh" in last_lines


def test_the_main_switch_beats_emulation():
    result = python(REPORT, NPU_ADAPTER="off", NPU_ADAPTER_EMULATE="1")
    assert (result.stdout, result.stderr) == ("{('disabled', 'NPU_ADAPTER=0')}\n", "")


def import_in_order():
    import torch

    sys.argv = argv = ["train.py", "-v", "--help", "a.b=2"]
    adapter = importlib.import_module("npu_adapter")
    seen = {"megatron loaded": "megatron" in sys.modules, "before": states(adapter)["norm"]}
    importlib.import_module("megatron.core.models.gpt")
    return {
        **seen,
        "after": states(adapter)["norm"],
        "initialised": torch.npu.is_initialized(),
        "argv": sys.argv is argv and argv == ["train.py", "-v", "--help", "a.b=2"],
    }


def states(adapter):
    return {record.name: record.state for record in adapter.status()}


def test_imports_initialise_nothing_and_only_rank_zero_speaks():
    results = on_bare_torch(import_in_order, env=npu_env(), world=2)
    expected = {"before": "pending", "after": "applied", "argv": True}
    assert results == [{**expected, "megatron loaded": False, "initialised": False}] * 2
    (summary,) = [line for line in results.output.splitlines() if "[npu_adapter]" in line]
    assert ("EMULATED" in summary) == bool(npu_env())


def only_import():
    importlib.import_module("npu_adapter")


@pytest.mark.parametrize(("level", "expected"), [("warning", ""), ("DEBUG", "applied hccl")])
def test_the_log_level(level, expected):
    output = on_bare_torch(only_import, env={**npu_env(), "NPU_ADAPTER_LOG": level}).output
    assert expected in output
    assert bool(output) == bool(expected)


def import_again():
    import torch

    import npu_adapter

    before = torch.empty, len(sys.meta_path), states(npu_adapter)
    importlib.reload(npu_adapter)
    for name in [name for name in sys.modules if name.startswith("npu_adapter")]:
        del sys.modules[name]
    again = importlib.import_module("npu_adapter")
    return before == (torch.empty, len(sys.meta_path), states(again))


def test_importing_again_wraps_nothing_twice():
    results = on_npu(import_again)
    assert (results, results.output) == ([True], "")


def import_late():
    import types

    import torch

    sys.modules["megatron.core"] = types.ModuleType("megatron.core")
    return error_of(only_import), torch.empty is torch._C._VariableFunctions.empty


def test_too_late_is_an_error_and_patches_nothing():
    ((error, untouched),) = on_bare_torch(import_late, env=npu_env())
    assert "too late" in error
    assert untouched


def run_script(path):
    runpy.run_path(str(path), run_name="__main__")


ASKS = "'cuda' if torch.cuda.is_available() and torch.cuda.device_count() else 'cpu'"


def run_beside(path):
    sys.path[:0] = [str(path.parent), str(path.parent / "libraries")]
    run_script(path)


def test_a_script_and_the_modules_beside_it_pick_the_npu_and_libraries_see_no_cuda(tmp_path):
    for name in ("helpers/devices.py", "libraries/library.py"):
        (tmp_path / name).parent.mkdir()
        (tmp_path / name).write_text(
            f"import torch\nx = torch.ones(1, device={ASKS})\n"
            "def seen(x): return x.is_cuda, x.device.type == 'cuda'\n"
        )
    (tmp_path / "train.py").write_text(
        "import npu_adapter, torch, library\nfrom helpers import devices\n"
        f"x = torch.ones(1).to({ASKS})\n"
        "print(x.device, devices.x.device, library.x.device, x.is_cuda, library.x.is_cuda,\n"
        "      devices.seen(x), library.seen(x))\n"
    )
    output = on_bare_torch(run_beside, tmp_path / "train.py", env=npu_env()).output
    assert "npu:0 npu:0 cpu True False (True, True) (False, False)" in output


def test_a_comparison_that_cannot_be_answered_is_refused(tmp_path):
    script = tmp_path / "train.py"
    script.write_text(
        "import npu_adapter\nif args.device == 'cuda' or device.type == 'cuda':\n"
        "    scale = x.device.type == 'cuda'\n"
    )
    with pytest.raises(RankFailure, match=r"(?s)'cuda' on line 3, .*npu_adapter run"):
        on_bare_torch(run_script, script, env=npu_env())


def report_from_child(queue):
    import torch

    queue.put(("npu_adapter" in sys.modules, str(torch.ones(1).cuda().device)))


def spawn_child():
    context = multiprocessing.get_context("spawn")
    queue = context.Queue()
    context.Process(target=report_from_child, args=[queue]).start()
    return queue.get(timeout=120)


def test_a_spawned_process_is_adapted_although_its_main_module_does_not_ask():
    results = on_npu(spawn_child)
    assert results == [(True, "npu:0")]
    assert "[npu_adapter]" not in results.output


def loaded_in_a_pool():
    # As CANN's compiler starts its workers: without the main module.
    vars(sys.modules["__main__"]).update(__spec__=None, __file__=None)
    with multiprocessing.get_context("spawn").Pool(1) as pool:
        loaded = "[name in __import__('sys').modules for name in ('torch', 'npu_adapter')]"
        asked = loaded, "__import__('torch').ones(1).cuda().device.type", loaded
        return [pool.apply_async(eval, [question]).get(120) for question in asked]


def test_a_spawned_process_loads_the_adapter_only_with_torch():
    assert on_npu(loaded_in_a_pool) == [[[False, False], "npu", [True, True]]]


def imported_copy():
    import npu_adapter

    for module in ("megatron.core", "megatron.training.dist_signal_handler"):
        importlib.import_module(module)
    registry = npu_adapter.patching.activation.activate()
    return registry.megatron.version, sys.modules["megatron.core"].__version__, states(npu_adapter)


def test_patches_fit_the_copy_that_comes_first_on_the_path():
    ((seen, imported, found),) = on_npu(imported_copy, training=True)
    assert imported.startswith(seen)
    assert found["device_lookup"] == "applied"


@pytest.mark.parametrize(
    ("arguments", "expected"),
    [
        ("-m npu_adapter doctor", True),
        ("-X dev -Wignore -Bmnpu_adapter", True),
        ("--check-hash-based-pycs never -u /venv/bin/npu-adapter run a.py", True),
        ("train.py -m npu_adapter", False),
        ("-m torch.distributed.run -m npu_adapter", False),
        ("-c pass npu-adapter", False),
        ("- npu-adapter", False),
        ("", False),
    ],
)
def test_the_command_is_told_from_a_script(monkeypatch, arguments, expected):
    from npu_adapter.patching.activation import started_as_command

    monkeypatch.setattr(sys, "orig_argv", ["python", *arguments.split()])
    assert started_as_command() == expected
