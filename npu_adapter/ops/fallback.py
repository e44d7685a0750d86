"""Records each time that an input lies outside a kernel's limits."""

from __future__ import annotations

from collections import Counter

import torch

from npu_adapter.log import warn_once

KERNEL_DTYPES = (torch.float16, torch.bfloat16, torch.float32)

#: Calls that took the plain-torch route, by operator and reason.
fallbacks: Counter[tuple[str, str]] = Counter()
#: Operators whose first call showed that this host's CANN lacks their kernel.
missing: set[str] = set()


def falls_back(operator: str, reason: str | None) -> bool:
    """Note why `operator` cannot be used, if there is a reason, and return whether there is."""
    if reason is not None:
        fallbacks[operator, reason] += 1
        warn_once(f"using plain torch instead of {operator}: {reason}")
    return reason is not None


def why_not_kernel_input(tensor: torch.Tensor) -> str | None:
    """Check the limits that all kernels share."""
    if tensor.device.type != "npu":
        return f"the input is on {tensor.device.type}"
    if tensor.dtype not in KERNEL_DTYPES:
        return f"the input is {tensor.dtype}"
    return None


def note_if_missing(operator: str, error: RuntimeError) -> None:
    """Add `operator` to `missing` if `error` says that CANN lacks it. Raise any other error.

    torch_npu looks a kernel up at its first call, before it launches anything.
    """
    if "GetWorkspaceSize not in" not in str(error):
        raise error
    missing.add(operator)
