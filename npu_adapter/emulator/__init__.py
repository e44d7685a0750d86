"""A strict stand-in for torch_npu: the ``npu`` device and the ``hccl`` backend on host memory.

Importing this package starts nothing. See docs/emulator.md.
"""

from __future__ import annotations

import importlib.util
import os
import sys
import threading

from npu_adapter.emulator.accounting import Traffic, Usage, reset_usage, usage
from npu_adapter.errors import ConflictError

__all__ = ["Traffic", "Usage", "is_running", "reset_usage", "start", "usage"]

_AUTOLOAD = "TORCH_DEVICE_BACKEND_AUTOLOAD"
_lock = threading.RLock()
_running = False


def start() -> None:
    """Supply ``torch_npu``, ``torch.npu`` and ``hccl``, without initialising the device."""
    global _running
    with _lock:
        if _running:
            return
        _keep_real_library_out()
        from npu_adapter.emulator.install import install

        install()
        _running = True


def is_running() -> bool:
    """Whether this process's ``npu`` device is the emulated one."""
    return _running


def _keep_real_library_out() -> None:
    if "torch_npu" not in sys.modules and importlib.util.find_spec("torch_npu") is not None:
        # This stays set, since spawned processes may import torch before the adapter.
        os.environ[_AUTOLOAD] = "0"
    import torch

    backend = torch._C._get_privateuse1_backend_name()
    if "torch_npu" in sys.modules or backend != "privateuseone":
        loaded = "torch_npu" if "torch_npu" in sys.modules else f"the {backend!r} device"
        raise ConflictError(
            f"cannot emulate an NPU: {loaded} is already loaded, and torch has room for only one "
            f"such device. Start Python with {_AUTOLOAD}=0, and import npu_adapter before "
            "torch_npu."
        )
