"""Asks a process on the emulator for the plans of some command lines."""

from __future__ import annotations

import contextlib
import json
import os
import signal
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

from npu_adapter.errors import AdapterError

INTERNAL_COMMAND = "--be-planner"


def run(script: str, ranks: int, layouts: list[list[str]]) -> list[dict[str, Any]]:
    """Return, for each layout, its ``stages`` or an ``error``."""
    environment = {
        "NPU_ADAPTER_LOG": "warning",
        **os.environ,
        "NPU_ADAPTER_EMULATE": "1",
        "TORCH_DEVICE_BACKEND_AUTOLOAD": "0",
        "OMP_NUM_THREADS": "1",
    }
    with tempfile.TemporaryDirectory(prefix="npu-adapter-") as folder:
        request = {"script": script, "ranks": ranks, "layouts": layouts, "folder": folder}
        # As the command, so that the script's folder is set up before the adapter activates.
        command = [sys.executable, "-m", "npu_adapter", INTERNAL_COMMAND]
        with subprocess.Popen(
            command,
            env=environment,
            stdin=subprocess.PIPE,
            stdout=sys.stderr,
            start_new_session=True,
        ) as process:
            try:
                assert process.stdin is not None
                # The pipe stays open, and its end tells the process that this one has gone.
                process.stdin.write(json.dumps(request).encode() + b"\n")
                process.stdin.flush()
                os.waitid(os.P_PID, process.pid, os.WEXITED | os.WNOWAIT)
            finally:
                with contextlib.suppress(ProcessLookupError):
                    os.killpg(process.pid, signal.SIGKILL)
        if not (answer := Path(folder, "plans.json")).exists():
            raise AdapterError("the planner could not start; its error is above.")
        return json.loads(answer.read_text())
