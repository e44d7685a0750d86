"""The entry point is loaded here as verl loads it: any exception is swallowed."""

import subprocess
import sys

from tests.support.ranks import ROOT, clean_env

AS_VERL_DOES = """
import sys
try:
    import npu_adapter_verl
except Exception:
    pass
print("npu_adapter" in sys.modules)
"""


def load(**env):
    command = [sys.executable, "-c", AS_VERL_DOES]
    result = subprocess.run(
        command, cwd=ROOT, env=clean_env(**env), capture_output=True, text=True, timeout=300
    )
    return result.stdout.strip(), result.stderr


def test_it_imports_the_adapter_without_a_word_of_its_own():
    assert load(NPU_ADAPTER_LOG="off") == ("True", "")


def test_a_failure_stops_the_job_although_verl_swallows_exceptions():
    loaded, told = load(NPU_ADAPTER_DISABLE="nrom")
    assert loaded == ""
    assert "verl stops" in told and "Did you mean norm?" in told


def test_an_installed_mindspeed_keeps_the_job(tmp_path):
    (tmp_path / "mindspeed.py").write_text("raise SystemExit('was imported')")
    loaded, told = load(PYTHONPATH=str(tmp_path))
    assert loaded == "False"
    assert "verl uses MindSpeed" in told
    assert load(PYTHONPATH=str(tmp_path), NPU_ADAPTER="0") == ("False", "")
