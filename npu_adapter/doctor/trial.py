"""Loads torch, the adapter and each patch's target in a process that may crash."""

from __future__ import annotations

import importlib
import importlib.util
import json
import os
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

_TIMEOUT = 600


def try_out(environ: dict[str, str]) -> dict[str, Any]:
    """Return what the trial found. `error` says how it failed, and `stage` in what."""
    with tempfile.TemporaryDirectory() as folder:
        record = Path(folder, "trial.json")
        # Run by path: importing this package would activate the adapter before the first stage.
        program = "import runpy, sys; runpy.run_path(sys.argv[1], run_name='__main__')"
        command = [sys.executable, "-c", program, __file__, str(record), json.dumps(sys.path)]
        try:
            result = subprocess.run(command, env=environ, capture_output=True, timeout=_TIMEOUT)
            lines = result.stderr.decode(errors="replace").strip().splitlines()
            ending = f"the process died with status {result.returncode} {' '.join(lines[-1:])}"
        except subprocess.TimeoutExpired:
            ending = f"it had not finished after {_TIMEOUT} s"
        found = json.loads(record.read_text()) if record.exists() else {"stage": "python"}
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
    from npu_adapter.patching.activation import activate
    from npu_adapter.patching.catalogue import built_in_patches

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


def _main(record: Path) -> None:
    found: dict[str, Any] = {}
    try:
        for stage in _stages(found):
            found["stage"] = stage
            record.write_text(json.dumps(found))
        found["stage"] = "done"
    except Exception as error:
        cause = f" ({error.__cause__})" if error.__cause__ and found["stage"] == "torch" else ""
        found["error"] = f"{type(error).__name__}: {error}{cause}"
    record.write_text(json.dumps(found))


if __name__ == "__main__":
    sys.path[:] = json.loads(sys.argv[3])
    _main(Path(sys.argv[2]))
