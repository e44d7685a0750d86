"""Loads torch, the adapter and each patch's target in a process that may crash."""

from __future__ import annotations

import importlib
import importlib.util
import os
from collections.abc import Iterator
from multiprocessing.connection import Connection
from typing import Any

from npu_adapter.launch import process
from npu_adapter.patching.activation import activate
from npu_adapter.patching.catalogue import built_in_patches

_TIMEOUT = 600


def try_out(environ: dict[str, str]) -> dict[str, Any]:
    """Return what the trial found. `error` says how it failed, and `stage` in what."""
    with process.Child(f"{__name__}:_serve", environ=environ) as child:
        has_ended = process.wait_until(child.has_ended, _TIMEOUT)
        ending = child.how_it_died() if has_ended else f"it had not finished after {_TIMEOUT} s"
    found = child.messages[-1] if child.messages else {"stage": "python"}
    return found if found["stage"] == "done" else {"error": ending, **found}


def _stages(found: dict[str, Any]) -> Iterator[str]:
    yield "torch"
    emulate = os.environ.get("NPU_ADAPTER_EMULATE") == "1"
    importlib.import_module("torch")
    if not emulate and importlib.util.find_spec("torch_npu"):
        yield "torch_npu"
        import torch_npu

        found["chips"] = [
            torch_npu.npu.get_device_name(i) for i in range(torch_npu.npu.device_count())
        ]
    yield "adapter"
    registry = activate()
    found["idle"] = registry.idle
    if registry.idle or not importlib.util.find_spec("megatron"):
        return
    yield "megatron"
    try:
        importlib.import_module("megatron.core")
        for patch in built_in_patches():
            for module in registry.target_modules(patch.name):
                if importlib.util.find_spec(module.partition(".")[0]):
                    found["module"] = module
                    importlib.import_module(module)
    finally:
        found["patches"] = [vars(record) for record in registry.status()]


def _serve(parent: Connection) -> None:
    found: dict[str, Any] = {}
    try:
        for stage in _stages(found):
            found["stage"] = stage
            parent.send(found)
        found["stage"] = "done"
    except Exception as error:
        cause = f" ({error.__cause__})" if error.__cause__ and found["stage"] == "torch" else ""
        found["error"] = f"{type(error).__name__}: {error}{cause}"
    parent.send(found)
