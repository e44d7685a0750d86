"""Runs the user's script as one rank of the planned job."""

from __future__ import annotations

import os
import sys
import traceback
from typing import Any, TextIO

import torch
from torch.optim.optimizer import register_optimizer_step_post_hook

from npu_adapter.emulator import shapes
from npu_adapter.emulator.chips import current_chip
from npu_adapter.errors import AdapterError
from npu_adapter.launch import environment, script
from npu_adapter.ops import guard
from npu_adapter.planning import files, megatron_job, missing_inputs, swift_job
from npu_adapter.planning.steps import Finished, Steps


def run(
    rank: int, ranks: int, tape: shapes.Tape, scratch: str, label: str, terminal: TextIO
) -> dict[str, Any]:
    """Call it in a process of its own, after `script.prepare`."""

    def progress(news: str) -> None:
        print(f"planning {label} (rank {rank}): {news}", file=terminal, flush=True)

    progress("building the model")
    os.environ.update(environment.for_rank(rank, ranks, current_chip()))
    steps = Steps(progress)
    try:
        files.protect(scratch)
        shapes.start(rank, ranks, tape, steps.launch, steps.collective)
        guard.run_without_values()
        megatron_job.install(steps, scratch)
        missing_inputs.install(progress)
        swift_job.install(scratch, progress)
        register_optimizer_step_post_hook(steps.after_torch_step)
        vars(torch)["save"] = lambda *args, **kwargs: None
        script.run_as_main(None if os.path.isfile(sys.argv[0]) else script.find_main(sys.argv[0]))
    except Finished:
        return {"rank": rank, **steps.record(), "tape": tape}
    except AdapterError as error:
        return {"error": str(error)}
    except SystemExit as stop:
        if stop.code:
            sys.stderr.flush()
            return {"exit": str(stop.code)}
    except BaseException as error:
        reason = traceback.format_exception_only(error)[-1].strip()
        return {"error": f"rank {rank} raised {reason}", "details": traceback.format_exc()}
    return {"error": "the script ended before its third optimizer step. Give it more steps."}
