"""Runs a job on the emulator, and reports what its ranks asked of the device."""

from __future__ import annotations

import importlib.util
import os
import signal
import socket
import sys
from multiprocessing.connection import Connection
from typing import IO, Any

from npu_adapter.emulator.chips import current_chip
from npu_adapter.errors import AdapterError
from npu_adapter.launch import environment, process, script

_SECONDS_TO_STOP = 15
_STOP_SIGNALS = signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGQUIT


def run(job: tuple[Any, ...], ranks: int, output: IO[str]) -> dict[str, Any]:
    """`job` is for `script.load`. When one rank fails, the others are stopped."""
    shared = environment.for_job(True, OMP_NUM_THREADS=str(max(1, (os.cpu_count() or 1) // ranks)))
    if importlib.util.find_spec("psutil") is None:
        raise AdapterError("a dry run needs psutil: pip install psutil, or the extra 'emulator'.")
    from npu_adapter.launch import host_memory

    if reason := host_memory.why_ranks_cannot_start(ranks):
        raise AdapterError(reason)
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    signals: list[int] = []
    for number in _STOP_SIGNALS:
        if signal.getsignal(number) is not signal.SIG_IGN:  # As under nohup.
            signal.signal(number, lambda number, frame: signals.append(number))
    children: list[process.Child] = []

    def failure() -> str | None:
        for rank, status in enumerate(child.poll() for child in children):
            if status == -signal.SIGKILL:
                return f"rank {rank} was killed, as happens when the host runs out of memory"
            if status:
                return f"rank {rank} ended with status {status}; its error is above"
        if signals:
            return "the job was interrupted"
        return host_memory.why_job_must_stop(child.pid for child in children)

    try:
        for rank in range(ranks):
            own = {**shared, **environment.for_rank(rank, ranks, current_chip(), port)}
            children.append(process.Child(f"{__name__}:_be_rank", *job, environ=own, output=output))
        # Asked again once all have ended, since the last may have failed in between.
        ended = process.wait_until(lambda: failure() or all(c.has_ended() for c in children))
        reason = failure() if ended is True else ended
    finally:
        process.stop(children, _SECONDS_TO_STOP)
    reports = [report for child in children for report in child.messages]
    return {"device": "emulated", "failure": reason, "ranks": reports}


def _be_rank(parent: Connection, *job: Any) -> None:
    """Report when the script ends, however it ends."""
    rank, pid = int(os.environ["RANK"]), os.getpid()
    try:
        main = script.load(*job)
    except AdapterError as error:
        sys.exit(f"npu-adapter: {error}")
    try:
        main()
    finally:
        if os.getpid() == pid:
            parent.send(_usage(rank))


def _usage(rank: int) -> dict[str, Any]:
    from npu_adapter import emulator
    from npu_adapter.ops.fallback import fallbacks

    used = emulator.usage()
    return {
        "rank": rank,
        "peak_memory_bytes": used.peak_memory,
        "kernel_launches": used.launches.total(),
        "syncs": used.syncs.total(),
        "collectives": {kind: traffic._asdict() for kind, traffic in used.collectives.items()},
        "fused_kernels": {k: n for k, n in sorted(used.launches.items()) if k.startswith("npu_")},
        "ai_cpu": dict(used.ai_cpu),
        "fallbacks": [
            {"operator": operator, "reason": reason, "calls": calls}
            for (operator, reason), calls in fallbacks.items()
        ],
    }
