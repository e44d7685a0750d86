import subprocess
import sys

import pytest

from npu_adapter import SettingsError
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
    assert "asks about CUDA" not in result.stderr


def test_with_the_adapter_off_the_script_runs_as_it_is(tmp_path):
    (tmp_path / "a.py").write_text("print('cuda')")
    assert npu_adapter("run", tmp_path / "a.py", NPU_ADAPTER="0").stdout == "cuda\n"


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
