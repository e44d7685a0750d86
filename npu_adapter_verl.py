"""The ``verl.plugins`` entry point, which ``import verl`` loads in the driver and in each worker.

It lies outside the package because importing any part of that activates the adapter. verl hides a
plugin's exception and goes on, so a failure must be caught out here, and become an exit.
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
        # Told as well, since a Ray worker exits without printing the reason.
        _tell(f"cannot start, so verl stops. NPU_ADAPTER=0 runs it unadapted. {error}")
        raise SystemExit(1) from error


def _tell(message: str) -> None:
    print(f"[npu_adapter] {message}", file=sys.stderr)


_load()
