import importlib.util
import shutil
import socket
from pathlib import Path

import pytest

from npu_adapter.doctor import diagnosis, inventory, launch_variables
from npu_adapter.doctor.redaction import redacted
from tests.support.command import npu_adapter


def problems(report, level="error"):
    return "\n".join(
        f"{f['problem']} {f['fix']}" for f in report["findings"] if f["level"] == level
    )


def test_it_works_when_import_torch_fails_and_prints_no_secrets(tmp_path):
    (tmp_path / "torch.py").write_text(
        "import os\n"
        "raise RuntimeError(f'libhccl.so {os.environ[\"HF_TOKEN\"]} https://me:pw123@example.invalid/')"
    )
    (tmp_path / "torch_npu.py").touch()
    (tmp_path / "mindspeed.py").write_text("raise SystemExit('was imported')")
    (tmp_path / "torch_npu-2.9.0.dist-info").mkdir()
    (tmp_path / "torch_npu-2.9.0.dist-info/METADATA").write_text(
        "Name: torch_npu\nVersion: 2.9.0\n"
    )
    (tmp_path / "cann/x86_64-linux").mkdir(parents=True)
    (tmp_path / "cann/x86_64-linux/ascend_toolkit_install.info").write_text("version=8.3.RC1\n")
    env = {
        "PYTHONPATH": str(tmp_path),
        "HF_TOKEN": "hf_hunter2",
        "ASCEND_HOME_PATH": f"{tmp_path}/cann",
    }

    result = npu_adapter("doctor", "--json", **env)
    assert result.returncode == 1
    assert (result.report["torch_npu"], result.report["cann"]) == ("2.9.0", "8.3.RC1")
    for part in ("libhccl.so", "set_env.sh", "matching pair"):
        assert part in problems(result.report)
    for part in ("released for CANN 8.5", "MindSpeed is installed"):
        assert part in problems(result.report, "warning")
    for part in ("expandable_segments", "TASK_QUEUE_ENABLE", "CPU_AFFINITY_CONF", "HCCL_BUFFSIZE"):
        assert part in problems(result.report, "note")
    text = npu_adapter("doctor", **env).stdout
    assert "libhccl.so" in text
    for secret in ("hunter2", "pw123"):
        assert secret not in text + result.stdout
    assert "see npu-adapter doctor" in npu_adapter("list", **env).stdout


@pytest.mark.slow
def test_it_names_both_megatrons_and_every_patch_that_does_not_fit(tmp_path):
    installed = Path(importlib.util.find_spec("megatron").submodule_search_locations[0])
    copy = shutil.copytree(installed, tmp_path / "megatron")
    for file, old in (
        ("datasets/utils.py", "def compile_helpers("),
        ("parallel_state.py", "def get_nccl_options("),
    ):
        source = copy / "core" / file
        source.write_text(source.read_text().replace(old, old + "new, "))

    result = npu_adapter("doctor", "--emulate", "--json", PYTHONPATH=str(tmp_path))
    report = result.report
    assert report["megatron"][0]["path"] == str(copy)
    assert [c["imported"] for c in report["megatron"]] == [True, False]
    states = {patch["name"]: patch["state"] for patch in report["patches"]}
    assert {name for name in states if states[name] == "does not fit"} == {
        "dataset_helpers",
        "hccl",
    }
    assert states["norm"] == "applied"
    assert "NPU_ADAPTER_DISABLE=hccl" in problems(report)
    assert result.returncode == 1


@pytest.mark.parametrize(
    ("environ", "level", "fix"),
    [
        ({"CUDA_VISIBLE_DEVICES": "0"}, "warning", "ASCEND_RT_VISIBLE_DEVICES"),
        ({"ASCEND_RT_VISIBLE_DEVICES": "1,0"}, "error", "0,1,2,3"),
        ({"ASCEND_RT_VISIBLE_DEVICES": "0, 1"}, "error", "without spaces"),
        ({"PYTORCH_NPU_ALLOC_CONF": "a", "PYTORCH_ALLOC_CONF": "a"}, "error", "Unset one"),
        ({"PYTORCH_CUDA_ALLOC_CONF": "a"}, "warning", "PYTORCH_NPU_ALLOC_CONF"),
        ({"CUDA_DEVICE_MAX_CONNECTIONS": "8"}, "warning", "Set it to 1"),
        ({"HCCL_CONNECT_TIMEOUT": "60"}, "error", "group's timeout"),
        ({"HCCL_CONNECT_TIMEOUT": "20m"}, "error", "group's timeout"),
        ({"HCCL_EVENT_TIMEOUT": "1900", "HCCL_EXEC_TIMEOUT": "3600"}, "warning", "follows"),
        ({"ASCEND_LAUNCH_BLOCKING": "1"}, "warning", "Unset it"),
    ],
)
def test_environment_mistakes(environ, level, fix):
    findings = [*diagnosis.check_environment(environ), *launch_variables.check(environ)]
    (finding,) = (f for f in findings if f.level != "note")
    assert finding.level == level
    assert fix in finding.fix


@pytest.mark.parametrize(
    ("torch_npu", "cann", "levels"),
    [
        ("2.10.0", "9.0.0", []),
        ("2.10.0+gitabc123", "8.5.0", ["warning"]),
        ("2.10.0.post2", "9.1.0", ["warning"]),
        ("2.10.0.post5", "9.0.0", ["warning"]),
        ("2.13.0", "9.0.0", ["warning"]),
        ("2.13.0", "9.2.0", []),
        ("2.10.0.post7", "9.2.0", []),
        ("2.10.0.post7", "9.1.0", ["warning"]),
        ("2.14.0", "9.2.0", []),
        ("2.14.0.post2", "9.2.0", ["note"]),
        ("2.7.1", "8.3.RC1", ["note"]),
    ],
)
def test_no_pair_of_torch_npu_and_cann_goes_unchecked_in_silence(torch_npu, cann, levels):
    facts = {"torch": None, "torch_npu": torch_npu, "cann": cann, "card_nodes": 8}
    assert [finding.level for finding in diagnosis.check_versions(facts)] == levels


@pytest.mark.parametrize(("minor", "levels"), [(15, ["warning"]), (18, ["note"]), (19, [])])
def test_beside_ms_swift_a_tested_megatron_is_advised(monkeypatch, tmp_path, minor, levels):
    (core := tmp_path / "megatron/core").mkdir(parents=True)
    (core / "package_info.py").write_text(f"MAJOR = 0\nMINOR = {minor}\nPATCH = 1\n")
    monkeypatch.setattr(inventory, "is_importable", lambda package: package == "mcore_bridge")
    findings = diagnosis.check_megatron([core])
    assert [f.level for f in findings if "megatron-core==0.19" in f.fix] == levels


def test_no_advice_on_a_variable_that_is_set():
    chosen = {"PYTORCH_ALLOC_CONF": "", "TASK_QUEUE_ENABLE": "1", "HCCL_BUFFSIZE": "64"}
    assert [f.problem.split()[0] for f in launch_variables.advise(chosen)] == ["CPU_AFFINITY_CONF"]


def test_nothing_that_stops_vllm_is_advised_beside_it():
    advice = " ".join(f.problem + f.fix for f in launch_variables.advise({}, has_vllm=True))
    assert "CPU_AFFINITY_CONF" in advice and "expandable" not in advice and "QUEUE" not in advice
    chosen = {"PYTORCH_NPU_ALLOC_CONF": "expandable_segments:True", "TASK_QUEUE_ENABLE": "2"}
    sleep, graphs = (f for f in launch_variables.advise(chosen, True) if f.level == "warning")
    assert "sleep mode" in sleep.problem and "VLLM_ASCEND_TASK_QUEUE_ENABLE=1" in graphs.fix


def test_only_an_unknown_chip_is_reported_and_an_a5_whose_cann_lacks_fp8():
    known = ["Ascend910B2C", "Ascend910_9391", "Ascend950PR_9599", "Ascend910_9581"]
    found = diagnosis.check_chips([*known, "Ascend310P3", "Ascend310P3"], "9.1.0")
    assert [(f.level, f.problem.split()[0]) for f in found] == [("warning", "Ascend310P3")]
    found = diagnosis.check_chips(known[:3], "9.0.0")
    assert [(f.level, f.problem.split()[0]) for f in found] == [("note", "Ascend950PR_9599")]


def test_a_report_names_no_host(monkeypatch):
    monkeypatch.setattr(socket, "gethostname", lambda: "node-07")
    error = (
        "CANN 8.5.0.1 at 12:30:45 in c10d::Store, torch 2.10.0: 192.0.2.7:16666, 192.0.2.8. and "
        "2001:db8::1 on node-12.lab.example; (worker, 29500) [peer]:29500 tcp://other:1/ head"
    )
    assert redacted({"cann": "8.5.0.1", "checks": [error]}, {"MASTER_ADDR": "head"}) == {
        "cann": "8.5.0.1",
        "checks": [
            "CANN 8.5.0.1 at 12:30:45 in c10d::Store, torch 2.10.0: ***:16666, ***. and "
            "*** on ***; (***, 29500) [***]:29500 tcp://***/ ***"
        ],
    }


def test_a_sound_setup_has_no_findings(tmp_path, monkeypatch):
    facts = {"torch": "2.10.0+cpu", "torch_npu": "2.10.0.post4", "cann": "9.1.0", "card_nodes": 8}
    environ = {"ASCEND_RT_VISIBLE_DEVICES": "0,1", "CUDA_DEVICE_MAX_CONNECTIONS": "1"}
    findings = [*diagnosis.check_versions(facts), *diagnosis.check_environment(environ)]
    assert [finding.level for finding in findings] == ["note"]
    monkeypatch.setattr(inventory, "DRIVER_INFO", tmp_path / "version.info")
    inventory.DRIVER_INFO.write_text("Version=25.2.0\nascendhal_version=7.35\n")
    assert inventory.driver_version() == "25.2.0"
