"""Runs verl's own command lines under ``npu-adapter exec``. Each starts a Ray of its own."""

import json
import os
import re
import secrets
import signal
import subprocess
import tempfile
from typing import NamedTuple

from tests.frameworks.verl.inputs import OFFLINE
from tests.support.ranks import ROOT, clean_env, has_npu

_RAY = {
    "RAY_ADDRESS": "local",
    # verl reserves up to ten CPUs for each card. Ray would start an idle worker for each.
    "RAY_OVERRIDE_RESOURCES": '{"CPU": 32}',
    "RAY_enable_worker_prestart": "0",
    "RAY_prestart_worker_first_driver": "0",
    "RAY_DEFAULT_OBJECT_STORE_MAX_MEMORY_BYTES": str(2**28),
    "RAY_memory_monitor_refresh_ms": "0",
    "RAY_DEDUP_LOGS": "0",
    "RAY_worker_niceness": "0",
    # Otherwise Ray writes one into the home folder.
    "RAY_AUTH_TOKEN": secrets.token_hex(),
}
TIMEOUT = 1500


class Job(NamedTuple):
    #: What verl logged, by step.
    steps: dict
    output: str

    def column(self, name):
        return [metrics[name] for metrics in self.steps.values()]


def run(trainer, folder, options, **env):
    folder.mkdir()
    options = {"trainer.logger": "[file]", "trainer.default_local_dir": folder, **options}
    command = ["npu-adapter", "exec", *([] if has_npu() else ["--emulate"]), "python", "-m"]
    command += [f"verl.trainer.{trainer}", *(f"{name}={value}" for name, value in options.items())]
    metrics, log = folder / "metrics.jsonl", folder / "log"
    # Ray's sockets need a short path.
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as scratch, log.open("w") as file:
        paths = {"RAY_TMPDIR": scratch, "HF_HOME": scratch, "VERL_FILE_LOGGER_PATH": str(metrics)}
        env = clean_env(**OFFLINE, **_RAY, **paths, PYTHONPATH=str(ROOT), **env)
        process = subprocess.Popen(
            command, cwd=folder, env=env, stdout=file, stderr=file, start_new_session=True
        )
        try:
            process.wait(TIMEOUT)
        finally:
            if process.poll() is None:
                os.killpg(process.pid, signal.SIGKILL)
    output = log.read_text(errors="replace")
    assert process.returncode == 0 and "WRONG KERNEL" not in output, output[-8000:]
    lines = map(json.loads, metrics.read_text().splitlines())
    return Job({line["step"]: line["data"] for line in lines}, output)


def false_alarms(output):
    alarm = re.compile(r"mindspeed|\bapex\b|transformer.?engine\W* (is|and|not)|traceback", re.I)
    return [line[:300] for line in output.splitlines() if alarm.search(line)]
