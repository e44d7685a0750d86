"""Starts a process that imports torch once, and forks for each pipeline stage of each layout."""

from __future__ import annotations

import functools
import gc
import os
import sys
import tempfile
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

from npu_adapter.emulator.chips import Chip
from npu_adapter.errors import AdapterError
from npu_adapter.launch import environment, process, script
from npu_adapter.patching.activation import activate

MOST_STAGES = 64
_MOST_AT_ONCE = 4


def run(path: str, ranks: int, chip: Chip, layouts: list[list[str]]) -> list[dict[str, Any]]:
    """Return, for each of the script's command lines, its ``stages`` or an ``error``.

    `path` is a file, or else the name of a module.
    """
    environ = environment.for_job(emulate=True, NPU_ADAPTER_LOG="warning")
    environ.update(environment.for_rank(0, ranks, chip), OMP_NUM_THREADS="1")
    with tempfile.TemporaryDirectory(prefix="npu-adapter-") as folder:
        request = f"{__name__}:_serve", path, ranks, layouts, folder
        with process.Child(*request, environ=environ, output=sys.stderr) as planner:
            process.wait_until(lambda: planner.has_ended() or planner.messages)
    if not planner.messages:
        raise AdapterError("the planner could not start; its error is above.")
    return planner.messages[0]


def _serve(parent: Connection, path: str, ranks: int, layouts: list[Any], folder: str) -> None:
    # If the script fills the host's memory, the kernel ends the plan and no other process.
    Path("/proc/self/oom_score_adj").write_text("1000")
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    script.prepare(path, [], is_module=not os.path.isfile(path))
    activate()
    import torch._dynamo  # noqa: F401  # Megatron's slowest import.

    from npu_adapter.planning import stage  # noqa: F401

    gc.freeze()
    plans = []
    for number, arguments in enumerate(layouts, 1):
        sys.argv[1:] = arguments
        label = f"layout {number}/{len(layouts)}, " * (len(layouts) > 1)
        plans.append(_plan(ranks, tempfile.mkdtemp(dir=folder), label))
    parent.send(plans)


def _plan(ranks: int, scratch: str, label: str) -> dict[str, Any]:
    # Rank 0 goes first: it knows the other stages' ranks, and they need what it tells them.
    (first,) = _run_stages({1: 0}, ranks, {}, scratch, label)
    if "error" in first:
        return first
    later = dict(enumerate(first.get("stage_ranks", [0])[1:], 2))
    if len(later) >= MOST_STAGES:
        return {"error": f"a plan has at most {MOST_STAGES} pipeline stages."}
    stages = [first, *_run_stages(later, ranks, first["tape"], scratch, label)]
    return next((stage for stage in stages if "error" in stage), {"stages": stages})


def _run_stages(
    stages: dict[int, int], ranks: int, tape: Any, scratch: str, label: str
) -> list[dict[str, Any]]:
    from npu_adapter.planning import stage

    with os.fdopen(os.dup(2), "w") as terminal:
        calls = [
            functools.partial(stage.run, rank, ranks, tape, scratch, f"{label}stage {n}", terminal)
            for n, rank in stages.items()
        ]
        ended = process.in_forks(calls, min(_MOST_AT_ONCE, len(os.sched_getaffinity(0))))
    return [_outcome(rank, *end) for rank, end in zip(stages.values(), ended, strict=True)]


def _outcome(rank: int, result: dict[str, Any] | None, log: str) -> dict[str, Any]:
    if result is None:
        return {"error": f"rank {rank} died.", "details": log[-4000:]}
    if "exit" in result:
        last = "".join(log.splitlines()[-1:])
        return {"error": f"the script exited with {result['exit']}: {last}"}
    return result
