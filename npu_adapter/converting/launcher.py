"""Runs a conversion in a process of its own, on the emulator, so that it needs no card."""

from __future__ import annotations

import importlib
import importlib.util
import signal
import sys
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

from npu_adapter.converting import folders
from npu_adapter.emulator.chips import current_chip
from npu_adapter.errors import AdapterError
from npu_adapter.launch import environment, process
from npu_adapter.patching.activation import activate


def import_model(source: Path, target: Path, tp: int) -> dict[str, Any]:
    if tp < 1:
        raise AdapterError(f"--tp is {tp}. Give the job's tensor-parallel size, from 1.")
    folders.check_model(source)
    return _convert("importing", source, target, tp)


def export_model(source: Path, target: Path, like: Path | None) -> dict[str, Any]:
    if like and not (folders.has_tokenizer(like) or (like / folders.CONFIG).exists()):
        raise AdapterError(f"--like names {like}, which is no folder with a config or a tokenizer.")
    return _convert("exporting", folders.iteration_in(source), target, like)


def _convert(direction: str, source: Path, target: Path, option: Any) -> dict[str, Any]:
    # mcore-bridge imports the last two without declaring them.
    if not all(map(importlib.util.find_spec, ("mcore_bridge", "datasets", "PIL"))):
        raise AdapterError(
            "a conversion needs mcore-bridge: pip install 'mcore-bridge==1.6.*' datasets pillow, "
            "or the extra 'hugging-face'."
        )
    quiet = {"NPU_ADAPTER_LOG": "warning", "LOG_LEVEL": "WARNING", "PYTHONWARNINGS": "ignore"}
    environ = environment.for_job(emulate=True, **quiet)
    environ.update(environment.for_rank(0, 1, current_chip()), HF_HUB_OFFLINE="1")
    # So that the draft is removed.
    signal.signal(signal.SIGTERM, lambda number, frame: sys.exit(128 + number))
    with folders.drafted(target) as draft:
        request = f"{__name__}:_serve", direction, source, draft, target.absolute(), option
        with process.Child(*request, environ=environ, output=sys.stderr) as child:
            process.wait_until(lambda: child.has_ended() or child.messages)
            status = child.poll()
        if not child.messages:
            killed = "was killed, as happens when the host runs out of memory"
            cause = killed if status == -signal.SIGKILL else "failed; its error is above"
            raise AdapterError(f"the conversion {cause}. Nothing was written.")
        if "error" in child.messages[0]:
            raise AdapterError(child.messages[0]["error"])
    return child.messages[0]


def _serve(parent: Connection, direction: str, *arguments: Any) -> None:
    try:
        activate()
        importlib.import_module(f"{__package__}.model").start()
        parent.send(importlib.import_module(f"{__package__}.{direction}").run(*arguments))
    except AdapterError as error:
        parent.send({"error": str(error)})
