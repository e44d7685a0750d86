"""Runs the ``npu-adapter`` command as a user does."""

import json
import subprocess
import sys

from tests.support.ranks import clean_env


def npu_adapter(*arguments, cwd=None, **env):
    """Return the finished process. With --json, `report` is what it printed."""
    command = [sys.executable, "-m", "npu_adapter", *map(str, arguments)]
    result = subprocess.run(
        command, env=clean_env(**env), cwd=cwd, capture_output=True, text=True, timeout=600
    )
    print(result.stdout[-4000:], result.stderr[-4000:])
    assert "WRONG KERNEL" not in result.stdout + result.stderr
    if "--json" in arguments and result.stdout.startswith(("{", "[")):
        result.report = json.loads(result.stdout)
    return result
