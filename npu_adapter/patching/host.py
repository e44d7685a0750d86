"""Finds out whether this host has a usable NPU, without initialising it."""

from __future__ import annotations

import importlib.util
import re
import sys

from npu_adapter.errors import AdapterError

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
    torch, torch_npu = version_numbers(torch_version), version_numbers(torch_npu_version)
    if torch[:2] != torch_npu[:2]:
        raise AdapterError(
            f"torch_npu {torch_npu_version} does not work with torch {torch_version}. Install a "
            f"matching pair: torch_npu=={'.'.join(map(str, torch[:2]))}.* for this torch, or "
            f"torch=={'.'.join(map(str, torch_npu))} for this torch_npu."
        )


def version_numbers(version: str) -> tuple[int, ...]:
    """The first three numbers of a version such as ``2.10.0.post4`` or ``8.3.RC1``."""
    return tuple(map(int, re.findall(r"\d+", version)[:3]))


def _explain_failure(error: Exception) -> AdapterError:
    from importlib import metadata

    try:
        check_pair(metadata.version("torch"), metadata.version("torch_npu"))
    except AdapterError as mismatch:
        return mismatch
    except metadata.PackageNotFoundError:
        pass
    return AdapterError(
        f"torch_npu is installed but does not load: {error.__cause__ or error}\n"
        f"Most often CANN's libraries are not on the path: source {SET_ENV} and start again. "
        "On a host without NPUs, uninstall torch_npu, or set TORCH_DEVICE_BACKEND_AUTOLOAD=0 and "
        "NPU_ADAPTER=0."
    )
