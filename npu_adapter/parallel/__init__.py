"""Parallel building blocks for models outside Megatron. Each name is imported on first use."""

from __future__ import annotations

import importlib
from typing import Any

# Public name, and the module below this package that defines it.
_EXPORTS = {
    "DistributedAttention": "context.distributed_attention",
    "FaultTolerance": "fault_tolerance.manager",
    "ProcessGroupHCCL": "fault_tolerance.group",
    "average_loss": "fsdp.reductions",
    "build_mesh": "fsdp.mesh",
    "clip_grad_norm_": "fsdp.reductions",
    "data_share": "fsdp.mesh",
    "parallelize": "fsdp.parallelize",
    "selective_checkpoint_context": "selective_checkpoint",
    "selective_checkpoint_policy": "selective_checkpoint",
    "shutdown": "fsdp.shutdown",
    "training_context": "fsdp.training",
}

__all__ = sorted(_EXPORTS)


def __getattr__(name: str) -> Any:
    if name not in _EXPORTS:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(f"{__name__}.{_EXPORTS[name]}"), name)


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
