"""Counts the host's work in one layer: that of a model with two, less that of a model with one."""

import functools
import inspect
import sys
from collections import Counter
from pathlib import Path
from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode

from benchmarks._jobs import Job
from benchmarks._step import Step
from npu_adapter import emulator

_ROOT = Path(emulator.__file__).parents[2]


class _Uploads(TorchDispatchMode):
    """Counts the copies to the device for which the host does not wait."""

    pinned = 0

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        before = emulator.usage().launches["copy_to_device"]
        result = op(*args, **(kwargs or {}))
        names = (formal.name for formal in op._schema.arguments)
        named = dict(zip(names, args, strict=False)) | (kwargs or {})
        if emulator.usage().launches["copy_to_device"] > before and named.get("non_blocking"):
            self.pinned += named.get("src", args[0]).is_pinned()
        return result


def count(job: Job) -> dict[str, Any]:
    """Call it in a process of its own."""
    torch.get_device_module("npu").set_device(0)
    torch.distributed.init_process_group(
        "hccl", store=torch.distributed.HashStore(), rank=0, world_size=1
    )
    return of_a_layer(job)


def of_a_layer(job: Job) -> dict[str, Any]:
    # The larger first, since Megatron sizes its record of auxiliary losses only once.
    (calls, usage), (fewer_calls, less_usage) = (
        _of_a_micro_batch(Step(job.but(num_layers=layers))) for layers in (2, 1)
    )
    calls.subtract(fewer_calls)
    of_inspect = sum(n for function, n in calls.items() if function.startswith("inspect.py"))
    return {
        **{key: usage[key] - less_usage[key] for key in usage},
        "calls": calls.total() - of_inspect,
        "inspect": of_inspect,
        "functions": (+calls).most_common(),
    }


def _of_a_micro_batch(step: Step) -> tuple[Counter[str], dict[str, int]]:
    step.whole()
    step.passes()  # The guard now knows the routes of these weights.
    calls: Counter[str] = Counter()

    def note(frame: Any, event: str, argument: Any) -> None:
        code = frame.f_code
        if event == "call" and (name := _counted(code.co_filename)) and not _is_emulated(frame):
            calls[f"{name}:{code.co_firstlineno} {code.co_name}"] += 1

    with torch.autograd.set_multithreading_enabled(False):
        sys.setprofile(note)
        try:
            step.passes()
        finally:
            sys.setprofile(None)
    emulator.reset_usage()
    with _Uploads() as uploads:
        step.passes()
    usage = emulator.usage()
    waits = usage.syncs.total() + usage.launches["copy_to_device"] - uploads.pinned
    return calls, {"waits": waits, "launches": usage.launches.total()}


@functools.cache
def _counted(path: str) -> str | None:
    if path == inspect.__file__:
        return "inspect.py"
    if any(Path(path).is_relative_to(_ROOT / folder) for folder in ("npu_adapter", "patches")):
        return str(Path(path).relative_to(_ROOT))
    return None


def _is_emulated(frame: Any) -> bool:
    """On a card, all that the emulator does is torch_npu's native code."""
    while frame and "/npu_adapter/emulator/" not in frame.f_code.co_filename:
        frame = frame.f_back
    return frame is not None
