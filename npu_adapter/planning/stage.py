"""Runs the user's script as one rank of the planned job."""

from __future__ import annotations

import os
from collections.abc import Callable
from typing import Any

import torch
from torch.optim.optimizer import register_optimizer_step_post_hook

from npu_adapter.emulator.native import runtime
from npu_adapter.errors import AdapterError
from npu_adapter.launch import script
from npu_adapter.planning import files, megatron_job, peers
from npu_adapter.planning.kernels import Kernels
from npu_adapter.planning.steps import Finished, Steps

_CARDS_PER_NODE = 8


def run(
    rank: int, ranks: int, tape: peers.Tape, scratch: str, progress: Callable[[str], None]
) -> dict[str, Any]:
    """Call it in a process of its own, after `script.prepare`."""
    files.protect(scratch)
    os.environ.update(
        RANK=str(rank),
        WORLD_SIZE=str(ranks),
        LOCAL_RANK=str(rank % _CARDS_PER_NODE),
        LOCAL_WORLD_SIZE=str(min(ranks, _CARDS_PER_NODE)),
        MASTER_ADDR="127.0.0.1",
        MASTER_PORT="0",
    )
    steps = Steps(progress)
    runtime.use_shapes_alone(Kernels(steps.launch))
    peers.install(rank, ranks, tape, steps.collective)
    megatron_job.install(steps, scratch)
    register_optimizer_step_post_hook(steps.after_torch_step)
    vars(torch)["save"] = lambda *args, **kwargs: None
    try:
        script.run_as_main()
    except Finished:
        return {"rank": rank, **steps.record()}
    except SystemExit as stop:
        if stop.code:
            raise
    raise AdapterError(
        "the script ended before it had taken three optimizer steps. Give it more steps."
    )
