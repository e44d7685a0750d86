"""Chooses between a kernel and plain torch, and records each input outside a kernel's limits."""

from __future__ import annotations

from collections import Counter

import torch

from npu_adapter.log import warn_once
from npu_adapter.settings import disabled_operators

KERNEL_DTYPES = (torch.float16, torch.bfloat16, torch.float32)

#: Calls that took the plain-torch route, by operator and reason.
fallbacks: Counter[tuple[str, str]] = Counter()
#: Operators whose first call showed that this host's CANN lacks their kernel.
missing: set[str] = set()


def falls_back(operator: str, reason: str | None) -> bool:
    """Whether to take the plain route: the operator's patch is off, or there is a `reason`."""
    if operator in disabled_operators:
        return True
    if reason is not None:
        fallbacks[operator, reason] += 1
        warn_once(f"using plain torch instead of {operator}: {reason}")
    return reason is not None


def kernel_takes(operator: str, tensor: torch.Tensor) -> bool:
    """The opposite of `falls_back`, for a kernel with no limits beyond the shared ones."""
    if tensor.dtype in KERNEL_DTYPES and tensor.device.type == "npu":
        return operator not in disabled_operators
    return not falls_back(operator, why_not_kernel_input(tensor))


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
