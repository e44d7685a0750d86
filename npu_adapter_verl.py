"""The ``verl.plugins`` entry point, which ``import verl`` loads in the driver and in each worker.

It lies outside the package because importing any part of that activates the adapter. verl hides a
plugin's exception in a debug message, so a failure must be caught, and told, out here.
"""

import importlib
import importlib.util
import os
import sys

__all__: list[str] = []


def _load() -> None:
    # verl imports MindSpeed wherever it finds it. Installing this package must not disturb that.
    if importlib.util.find_spec("mindspeed"):
        if os.environ.get("NPU_ADAPTER") != "0":
            _tell("verl uses MindSpeed, which is installed. Uninstall it to use npu_adapter.")
        return
    try:
        importlib.import_module("npu_adapter")
    except Exception as error:
        _tell(f"NOT ACTIVE, so verl goes on with an unadapted Megatron: {error}")
        raise


def _tell(message: str) -> None:
    print(f"[npu_adapter] {message}", file=sys.stderr)


_load()
