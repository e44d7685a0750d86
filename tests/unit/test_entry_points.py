"""The ways into an installed adapter, and into each release's environment."""

import shutil
import subprocess
import sys
from importlib import metadata

from tests.support.ranks import ROOT, clean_env


def test_the_variables_are_read_at_import():
    for suffix in ("", "_EMULATE", "_ENABLE", "_DISABLE", "_LOG", "_TRANSLATE"):
        variable = f"NPU_ADAPTER{suffix}"
        command, env = [sys.executable, "-c", "import npu_adapter"], clean_env(**{variable: "?"})
        ended = subprocess.run(command, env=env, capture_output=True, text=True, timeout=120)
        assert f"SettingsError: {variable}" in ended.stderr


def test_the_entry_points_load():
    points = {f"{p.group}:{p.name}": p for p in metadata.distribution("npu_adapter").entry_points}
    assert callable(points["console_scripts:npu-adapter"].load())
    assert points["verl.plugins:npu_adapter"].load()


def test_ci_environment_runs_python_with_the_arguments_on_the_release(tmp_path):
    shutil.copytree(ROOT / "ci", tmp_path / "ci")
    (tmp_path / ".venv/bin").mkdir(parents=True)
    (tmp_path / ".venv/bin/python").symlink_to(sys.executable)
    versions = (ROOT / "ci/environment-releases.txt").read_text().splitlines()
    (version,) = (line for line in versions if line.startswith("0.13."))
    # Marked as built, so that nothing is downloaded.
    built = tmp_path / "envs" / f"megatron-{version}"
    built.mkdir(parents=True)
    (built / ".built-from").write_text(version)
    script = "import sys; print(sys.path[1], sys.argv[1:]); sys.exit(3)"
    ended = subprocess.run(
        [tmp_path / "ci/environment", "0.13", "-c", script, "two words"],
        env=clean_env(ENVS=str(built.parent), PIP_NO_INDEX="1"),
        capture_output=True,
        text=True,
        timeout=60,
    )
    assert (ended.returncode, ended.stdout) == (3, f"{built} ['two words']\n"), ended.stderr
