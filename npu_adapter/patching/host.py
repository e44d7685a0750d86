"""Finds out whether this host has a usable NPU, without initialising it."""

from __future__ import annotations

import importlib.util
import sys

from packaging.version import Version

from npu_adapter.errors import AdapterError
from npu_adapter.patching.releases import installed_version, release_of

SET_ENV = (
    "CANN's set_env.sh (by default /usr/local/Ascend/cann/set_env.sh or "
    "/usr/local/Ascend/ascend-toolkit/set_env.sh)"
)


def why_no_npu() -> str | None:
    """Load torch_npu if it is installed. Return None if it has a device, and otherwise why not."""
    if "torch_npu" not in sys.modules and importlib.util.find_spec("torch_npu") is None:
        return "no NPU: torch_npu is not installed"
    try:
        import torch
        import torch_npu
    except Exception as error:
        raise _explain_failure(error) from error
    check_pair(torch.__version__, torch_npu.__version__)
    # Not is_available(), which caches the count: Ray's workers choose their devices later.
    return None if torch_npu.npu.device_count() > 0 else "no NPU: torch_npu sees no device"


def check_pair(torch_version: str, torch_npu_version: str) -> None:
    """Each torch_npu is built for the torch of the same major and minor number."""
    if release_of(torch_version) != release_of(torch_npu_version):
        major, minor = Version(torch_version).release[:2]
        raise AdapterError(
            f"torch_npu {torch_npu_version} does not work with torch {torch_version}. Install a "
            f"matching pair: torch_npu=={major}.{minor}.* for this torch, or "
            f"torch=={Version(torch_npu_version).base_version} for this torch_npu."
        )


def _explain_failure(error: Exception) -> AdapterError:
    torch, torch_npu = installed_version("torch"), installed_version("torch_npu")
    try:
        if torch and torch_npu:
            check_pair(torch, torch_npu)
    except AdapterError as mismatch:
        return mismatch
    return AdapterError(
        f"torch_npu is installed but does not load: {error.__cause__ or error}\n"
        f"Most often CANN's libraries are not on the path: source {SET_ENV} and start again. "
        "On a host without NPUs, uninstall torch_npu, or set TORCH_DEVICE_BACKEND_AUTOLOAD=0 and "
        "NPU_ADAPTER=0."
    )
