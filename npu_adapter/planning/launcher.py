"""The process that imports torch once, and forks a rank for each pipeline stage of each layout."""

from __future__ import annotations

import gc
import json
import os
import sys
import traceback
from pathlib import Path
from typing import Any

from npu_adapter.errors import AdapterError
from npu_adapter.launch import script
from npu_adapter.launch.ranks import end_with
from npu_adapter.patching.activation import activate

MOST_STAGES = 64
_MOST_AT_ONCE = 4


def main() -> int:
    # If the script fills the host's memory, the kernel ends the plan and no other process.
    Path("/proc/self/oom_score_adj").write_text("1000")
    request = json.loads(sys.stdin.readline())
    end_with(os.dup(0))
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    script.prepare(request["script"], [])
    activate()
    import torch._dynamo  # noqa: F401  # Megatron's slowest import.

    from npu_adapter.planning import stage  # noqa: F401

    gc.freeze()
    folder = Path(request["folder"])
    plans = []
    for number, arguments in enumerate(request["layouts"]):
        scratch = folder / str(number)
        scratch.mkdir()
        sys.argv[1:] = arguments
        label = f"layout {number + 1}/{len(request['layouts'])}, " * (len(request["layouts"]) > 1)
        plans.append(_plan(request["ranks"], scratch, label))
    (folder / "plans.json").write_text(json.dumps(plans))
    return 0


def _plan(ranks: int, scratch: Path, label: str) -> dict[str, Any]:
    # Rank 0 goes first: it knows the other stages' ranks, and they need what it tells them.
    (first,) = _run_stages([(1, 0)], ranks, {}, scratch, label)
    if "error" in first:
        return first
    later = list(enumerate(first.get("stage_ranks", [0]), 1))[1:]
    if len(later) >= MOST_STAGES:
        return {"error": f"a plan has at most {MOST_STAGES} pipeline stages."}
    stages = [first, *_run_stages(later, ranks, first["tape"], scratch, label)]
    return next((stage for stage in stages if "error" in stage), {"stages": stages})


def _run_stages(
    stages: list[tuple[int, int]], ranks: int, tape: Any, scratch: Path, label: str
) -> list[dict[str, Any]]:
    running: set[int] = set()
    at_once = min(_MOST_AT_ONCE, len(os.sched_getaffinity(0)))
    for number, rank in stages:
        if len(running) == at_once:
            running.discard(os.wait()[0])
        if (pid := os.fork()) == 0:
            try:
                _be_stage(rank, ranks, tape, scratch, f"{label}stage {number}")
            finally:
                os._exit(0)
        running.add(pid)
    for pid in running:
        os.waitpid(pid, 0)
    return [_outcome(scratch, rank) for _, rank in stages]


def _be_stage(rank: int, ranks: int, tape: Any, scratch: Path, label: str) -> None:
    from npu_adapter.planning import stage

    terminal = os.fdopen(os.dup(2), "w", buffering=1)
    log = os.open(scratch / f"{rank}.log", os.O_WRONLY | os.O_CREAT | os.O_APPEND)
    os.dup2(log, 1)
    os.dup2(log, 2)

    def progress(news: str) -> None:
        print(f"planning {label} (rank {rank}): {news}", file=terminal)

    progress("building the model")
    try:
        outcome = {**stage.run(rank, ranks, tape, str(scratch), progress), "tape": tape}
    except AdapterError as error:
        outcome = {"error": str(error)}
    except SystemExit as stop:
        sys.stderr.flush()
        last = _log(scratch, rank).splitlines()[-1:]
        outcome = {"error": f"the script exited with {stop.code}: {''.join(last)}"}
    except BaseException as error:
        reason = traceback.format_exception_only(error)[-1].strip()
        outcome = {"error": f"rank {rank} raised {reason}", "details": traceback.format_exc()}
    (scratch / f"{rank}.json").write_text(json.dumps(outcome))


def _outcome(scratch: Path, rank: int) -> dict[str, Any]:
    if (file := scratch / f"{rank}.json").exists():
        return json.loads(file.read_text())
    return {"error": f"rank {rank} died.", "details": _log(scratch, rank)[-4000:]}


def _log(scratch: Path, rank: int) -> str:
    return (scratch / f"{rank}.log").read_text(errors="replace")
