"""Keeps a recorded job from saving.

Its steps have no dropout, or another job's inputs. A real run would lose its own checkpoints to
them, or resume from them.
"""

from __future__ import annotations

import functools
import os
import sys
from collections.abc import Callable, Iterator
from typing import Any

Logic = Callable[..., Any]

#: Each is all of a save, with its tracker and the removal of older ones.
_LEFT_OUT = (
    "megatron.training.training:save_checkpoint",
    "megatron.bridge.training.checkpointing:save_checkpoint",
    "swift.megatron.trainers.base:BaseMegatronTrainer.save_checkpoint",
)
#: Their callers would go on to name the checkpoint as the latest, and remove older ones. All ranks
#: reach them before a file is written. The last two catch a function that was imported by name.
_END_THE_JOB = (
    "verl.workers.engine.megatron.transformer_impl:MegatronEngine.save_checkpoint",
    "megatron.core.dist_checkpointing:save",
    "megatron.core.dist_checkpointing.serialization:save_preprocess",
    "torch.distributed.checkpoint.filesystem:FileSystemWriter.__init__",
)


def guards(
    say: Callable[[str], None], stop: Callable[[], None]
) -> Iterator[tuple[Any, str, Logic]]:
    """For each way to save that the job has imported: its owner, its name, and what to run."""

    # A loop may import these only when it first saves.
    import megatron.core.dist_checkpointing.serialization  # noqa: F401
    import torch.distributed.checkpoint.filesystem  # noqa: F401

    def leave_out(*_: Any, **__: Any) -> None:
        say("no checkpoint is saved while a job is recorded")

    def end_the_job(*_: Any, **__: Any) -> None:
        leave_out()
        stop()

    def only_to_memory(original: Logic, obj: Any, f: Any, *args: Any, **kwargs: Any) -> None:
        # One rank may save alone, so the job cannot end here.
        (leave_out if isinstance(f, str | os.PathLike) else original)(obj, f, *args, **kwargs)

    kinds: dict[str, Logic] = {
        **dict.fromkeys(_LEFT_OUT, leave_out),
        **dict.fromkeys(_END_THE_JOB, end_the_job),
        "torch:save": only_to_memory,
    }
    for path, logic in kinds.items():
        module, _, attribute = path.partition(":")
        if module in sys.modules:
            *owners, name = attribute.split(".")
            yield functools.reduce(getattr, owners, sys.modules[module]), name, logic
