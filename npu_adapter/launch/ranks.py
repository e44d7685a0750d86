"""Starts a dry run's ranks, and leaves no process of theirs behind."""

from __future__ import annotations

import contextlib
import os
import signal
import socket
import subprocess
import sys
import threading
import time
from pathlib import Path
from typing import Any

from npu_adapter.errors import AdapterError
from npu_adapter.launch import host_memory

#: Names the file for a rank's report.
REPORT = "_NPU_ADAPTER_REPORT"
_LIFELINE = "_NPU_ADAPTER_LIFELINE"
# A larger job is laid out as several nodes of this size.
_CARDS_PER_NODE = 8
_SECONDS_TO_STOP = 15
_STOP_SIGNALS = signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGQUIT

Process = subprocess.Popen[bytes]


def run_ranks(job: list[str], files: list[Path], output: Any) -> str | None:
    """Return what went wrong, if anything. When one rank fails, the others are stopped."""
    if reason := host_memory.why_ranks_cannot_start(len(files)):
        raise AdapterError(reason)
    # The writing end stays open here, until this process ends in whatever way.
    lifeline, _ = os.pipe()
    shared = {**_environment(len(files)), _LIFELINE: str(lifeline)}
    command = [sys.executable, "-m", "npu_adapter", "run", *job]
    received: list[int] = []
    for number in _STOP_SIGNALS:
        if signal.getsignal(number) is not signal.SIG_IGN:  # As under nohup.
            signal.signal(number, lambda number, frame: received.append(number))
    processes: list[Process] = []
    try:
        for rank, file in enumerate(files):
            own = {"RANK": str(rank), "LOCAL_RANK": str(rank % _CARDS_PER_NODE), REPORT: str(file)}
            # Each leads a process group, which also holds all that it starts.
            processes.append(
                subprocess.Popen(
                    command,
                    env={**shared, **own},
                    stdout=output,
                    pass_fds=[lifeline],
                    start_new_session=True,
                )
            )
        return _watch(processes, received)
    finally:
        _stop(processes)


def end_with_launcher() -> None:
    """In a rank: end, with all its children, if the launcher is killed."""
    if lifeline := os.environ.pop(_LIFELINE, None):
        end_with(int(lifeline))


def end_with(pipe: int) -> None:
    """Kill this process's group once the other end of the pipe is closed."""

    def wait() -> None:
        os.read(pipe, 1)
        os.killpg(0, signal.SIGKILL)

    threading.Thread(target=wait, daemon=True).start()


def _environment(ranks: int) -> dict[str, str]:
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    return {
        "OMP_NUM_THREADS": str(max(1, (os.cpu_count() or 1) // ranks)),
        **os.environ,
        "TORCH_DEVICE_BACKEND_AUTOLOAD": "0",
        "GLOO_SOCKET_IFNAME": "lo",
        "MASTER_ADDR": "127.0.0.1",
        "MASTER_PORT": str(port),
        "WORLD_SIZE": str(ranks),
        "LOCAL_WORLD_SIZE": str(min(ranks, _CARDS_PER_NODE)),
    }


def _watch(processes: list[Process], signals: list[int]) -> str | None:
    while not signals:
        statuses = [_status(process) for process in processes]
        for rank, status in enumerate(statuses):
            if status == -signal.SIGKILL:
                return f"rank {rank} was killed, as happens when the host runs out of memory"
            if status:
                return f"rank {rank} ended with status {status}; its error is above"
        if None not in statuses:
            return None
        if reason := host_memory.why_job_must_stop(process.pid for process in processes):
            return reason
        time.sleep(0.05)
    return "the job was interrupted"


def _status(process: Process) -> int | None:
    """Like ``poll``, but the process is not reaped, so that its group's id stays ours."""
    ended = os.waitid(os.P_PID, process.pid, os.WEXITED | os.WNOHANG | os.WNOWAIT)
    if ended is None:
        return None
    return ended.si_status if ended.si_code == os.CLD_EXITED else -ended.si_status


def _stop(processes: list[Process]) -> None:
    _signal_groups(processes, signal.SIGTERM)
    deadline = time.monotonic() + _SECONDS_TO_STOP
    while time.monotonic() < deadline and None in map(_status, processes):
        time.sleep(0.05)
    _signal_groups(processes, signal.SIGKILL)
    for process in processes:
        process.wait()


def _signal_groups(processes: list[Process], number: int) -> None:
    for process in processes:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(process.pid, number)
