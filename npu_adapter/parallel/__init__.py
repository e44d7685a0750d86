"""Parallel building blocks for models outside Megatron. Each name is imported on first use."""

from __future__ import annotations

import importlib
from typing import TYPE_CHECKING, Any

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

__all__ = [
    "DistributedAttention",
    "FaultTolerance",
    "ProcessGroupHCCL",
    "average_loss",
    "build_mesh",
    "clip_grad_norm_",
    "data_share",
    "parallelize",
    "selective_checkpoint_context",
    "selective_checkpoint_policy",
    "shutdown",
    "training_context",
]

if TYPE_CHECKING:
    from npu_adapter.parallel.context.distributed_attention import DistributedAttention
    from npu_adapter.parallel.fault_tolerance.group import ProcessGroupHCCL
    from npu_adapter.parallel.fault_tolerance.manager import FaultTolerance
    from npu_adapter.parallel.fsdp.mesh import build_mesh, data_share
    from npu_adapter.parallel.fsdp.parallelize import parallelize
    from npu_adapter.parallel.fsdp.reductions import average_loss, clip_grad_norm_
    from npu_adapter.parallel.fsdp.shutdown import shutdown
    from npu_adapter.parallel.fsdp.training import training_context
    from npu_adapter.parallel.selective_checkpoint import (
        selective_checkpoint_context,
        selective_checkpoint_policy,
    )
else:
    # Hidden from type checkers, which would take it to supply every name.
    def __getattr__(name: str) -> Any:
        if name not in _EXPORTS:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        return getattr(importlib.import_module(f"{__name__}.{_EXPORTS[name]}"), name)


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
