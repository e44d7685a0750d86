"""Launches kernels that are so recent that a host's CANN or torch_npu may lack them."""

from __future__ import annotations

from typing import Any

import torch

from npu_adapter.ops import guard
from npu_adapter.ops.fallback import falls_back, missing, note_if_missing


def launch(kernel: guard.Guarded, reason: str | None, *args: Any) -> Any:
    """Run the kernel, or its plain route if there is a `reason`."""
    name, lacking = kernel.operator, "this host's CANN or torch_npu lacks it"
    if name in missing or not hasattr(torch.ops.npu, name):
        reason = lacking
    if not falls_back(name, reason):
        try:
            return kernel(*args)
        except RuntimeError as error:
            note_if_missing(name, error)
            falls_back(name, lacking)
    with torch.autocast("npu", enabled=False):
        return kernel.plain(*args)
