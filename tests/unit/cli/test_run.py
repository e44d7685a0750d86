import functools
import os
import signal
import subprocess
import sys

import pytest

from npu_adapter import SettingsError
from npu_adapter.launch import host_memory
from npu_adapter.settings import read_settings
from tests.support.command import npu_adapter
from tests.support.ranks import ROOT, RankFailure, clean_env, npu_env, on_bare_torch, on_npu

UNEDITED = """
import multiprocessing, sys, torch
from helper import pick

def in_child(queue):
    queue.put(("cuda", pick()))

if __name__ == "__main__":
    context = multiprocessing.get_context("spawn")
    queue = context.Queue()
    context.Process(target=in_child, args=[queue]).start()
    print(torch.ones(1, device=pick()).is_cuda, queue.get(timeout=200), sys.argv[1:], __file__)
    sys.exit(7)
"""


def test_an_unedited_script_its_sibling_and_its_child_are_translated(tmp_path):
    script = tmp_path / "my train; x.py"
    script.write_text(UNEDITED)
    (tmp_path / "helper.py").write_text(
        "import torch\ndef pick():\n    return 'cuda' if torch.cuda.is_available() else 'cpu'\n"
    )
    result = npu_adapter("run", script, "--help", "--", "--ranks", "$HOME", **npu_env())
    assert result.stdout == f"True ('npu', 'npu') ['--help', '--', '--ranks', '$HOME'] {script}\n"
    assert result.returncode == 7
    assert "queries CUDA" not in result.stderr


def test_with_the_adapter_off_the_script_runs_as_it_is(tmp_path):
    (tmp_path / "a.py").write_text("print('cuda')")
    assert npu_adapter("run", tmp_path / "a.py", NPU_ADAPTER="0").stdout == "cuda\n"


MAIN = """
import multiprocessing, sys
from utils.device import NAME

def describe():
    main = sys.modules["__main__"]
    names = sorted(name for name in vars(main) if not name.startswith("__"))
    return __name__, __spec__ and __spec__.name, __package__, main.__file__, names, sys.argv

def in_child(queue):
    queue.put((describe(), NAME, "cuda"))

if __name__ == "__main__":
    print(describe())
    for method in ("spawn", "forkserver"):
        context = multiprocessing.get_context(method)
        queue = context.Queue()
        context.Process(target=in_child, args=[queue]).start()
        print(queue.get(timeout=200))
"""


@pytest.mark.parametrize("program", [["train.py"], ["-m", "job.train"]], ids=["script", "module"])
def test_the_main_module_is_what_python_makes_it_and_folders_are_translated(tmp_path, program):
    for name in ("utils", "job", "json"):
        (tmp_path / name).mkdir()
    (tmp_path / "utils/device.py").write_text("NAME = 'cuda'")
    for name in ("train.py", "job/train.py"):
        (tmp_path / name).write_text(MAIN)
    command = [sys.executable, *program, "-m", "x"]
    stock = subprocess.check_output(command, cwd=tmp_path, text=True, timeout=600)
    result = npu_adapter("run", *program, "-m", "x", cwd=tmp_path, **npu_env())
    assert result.stdout == stock.replace("'cuda'", "'npu'")
    assert result.stderr.count("patches on") == 1


JOB = """
import os, torch, torch.distributed as dist
from npu_adapter.ops.norm import rms_norm

torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
dist.init_process_group("nccl")
torch.ones(2**20 * (dist.get_rank() + 1), device="cuda")
torch.cuda.reset_peak_memory_stats()
x = torch.ones(2, 8, device="cuda")
dist.all_reduce(x)
rms_norm(x, x[0], 1e-5), rms_norm(x.cpu(), x[0].cpu(), 1e-5)
print("the job's own output")
"""


def test_a_dry_run_reports_memory_traffic_kernels_and_fallbacks(tmp_path):
    (tmp_path / "job.py").write_text(JOB)
    result = npu_adapter("run", "--emulate", "--ranks", 2, "--json", tmp_path / "job.py")
    assert result.returncode == 0
    assert [r["peak_memory_bytes"] // 2**20 for r in result.report["ranks"]] == [4, 8]
    for rank in result.report["ranks"]:
        assert rank["collectives"] == {"all_reduce": {"calls": 1, "bytes": 64}}
        assert rank["fused_kernels"] == {"npu_rms_norm": 1}
        assert rank["fallbacks"] == [
            {"operator": "npu_rms_norm", "reason": "the input is on cpu", "calls": 1}
        ]


def test_a_failing_rank_stops_the_dry_run(tmp_path):
    (tmp_path / "job.py").write_text(
        "import os, time\nassert os.environ['RANK'] == '0', 'boom'\ntime.sleep(3600)\n"
    )
    result = npu_adapter("run", "--emulate", "--ranks", 2, tmp_path / "job.py")
    assert result.returncode == 1
    assert "boom" in result.stderr
    assert "rank 1 ended with status 1" in result.stderr
    assert "EMULATED NPUs, up to the failure" in result.stdout


WITH_A_CHILD = """
import os, subprocess, sys, time
print(os.getpid(), subprocess.Popen(["sleep", "600"]).pid, flush=True)
os.kill(os.getpid(), 9) if sys.argv[1] == "None" else time.sleep(600)
"""


@pytest.mark.parametrize("stop", [None, signal.SIGHUP, signal.SIGKILL])
def test_a_dry_run_leaves_no_process_behind(tmp_path, stop):
    (tmp_path / "job.py").write_text(WITH_A_CHILD)
    command = [sys.executable, "-m", "npu_adapter", "run", "--emulate", "job.py", str(stop)]
    env = clean_env(TMPDIR=str(tmp_path))
    # Under nohup the launcher would inherit an ignored SIGHUP.
    restore = functools.partial(signal.signal, signal.SIGHUP, signal.SIG_DFL)
    how = {"cwd": tmp_path, "env": env, "stdout": subprocess.PIPE, "preexec_fn": restore}
    with subprocess.Popen(command, **how) as launcher:
        assert len(launcher.stdout.readline().split()) == 2
        if stop:
            launcher.send_signal(stop)
        # The rank and its child hold the pipe, so it ends only when they have.
        launcher.communicate(timeout=120)
    assert launcher.returncode


def test_a_job_that_fills_the_hosts_memory_is_stopped_with_the_cause(monkeypatch):
    monkeypatch.setattr(host_memory, "_RESERVE", 2**20)
    assert host_memory.why_job_must_stop([os.getpid()]) is None
    monkeypatch.setattr(host_memory, "available", lambda: 2**19)
    assert "does not fit in host memory" in host_memory.why_job_must_stop([os.getpid()])
    assert host_memory.why_job_must_stop([]) is None


@pytest.mark.slow
def test_torchrun_starts_the_example_without_its_import_line(tmp_path):
    source = (ROOT / "examples/train_gpt.py").read_text().replace("import npu_adapter", "")
    (tmp_path / "train.py").write_text(source)
    command = [
        *(sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2"),
        *("--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"),
        *("-m", "npu_adapter", "run", "train.py", "--text=train.py", "--steps=5"),
    ]
    output = subprocess.check_output(
        command, cwd=tmp_path, env=clean_env(**npu_env()), text=True, timeout=600
    )
    assert "2 ranks on npu" in output
    assert "step   5/5" in output


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["missing.py"], "there is no file"),
        (["-m", "no_such.module"], "there is no module"),
        (["-m", "a/b.py"], "Leave out -m"),
        (["--emulate", "--ranks", 100_000, __file__], "of host memory"),
        (["--ranks", 2, __file__], "Add --emulate"),
        (["--emulate", "--ranks", 0, __file__], "at least 1"),
    ],
)
def test_mistakes(arguments, message):
    result = npu_adapter("run", *arguments)
    assert result.returncode == 2
    assert message in result.stderr


def import_both(folder):
    sys.path.insert(0, str(folder))
    import bridge.device
    import other

    return bridge.device.name, other.name


def test_translation_extends_to_the_named_packages_alone(tmp_path):
    (tmp_path / "bridge").mkdir()
    for file in ("bridge/device.py", "other.py"):
        (tmp_path / file).write_text("name = 'cuda'\n")
    results = on_npu(import_both, tmp_path, env={"NPU_ADAPTER_TRANSLATE": " bridge, brigde,"})
    assert results == [("npu", "cuda")]
    assert "names brigde, which is not on the path" in results.output


def test_a_package_that_cannot_be_translated_is_refused():
    env = {**npu_env(), "NPU_ADAPTER_TRANSLATE": "pytest"}
    with pytest.raises(RankFailure, match="after pytest, which is too late"):
        on_bare_torch(__import__, "npu_adapter", env=env)
    with pytest.raises(SettingsError, match="import names"):
        read_settings({"NPU_ADAPTER_TRANSLATE": "torch.nn"}, [])
    with pytest.raises(SettingsError, match="needs the patch megatron_source"):
        read_settings({"NPU_ADAPTER_TRANSLATE": "a", "NPU_ADAPTER_DISABLE": "all"}, [])
