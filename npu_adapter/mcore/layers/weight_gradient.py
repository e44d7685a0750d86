"""A dense linear's weight gradient, for linears whose backward is ours."""

from __future__ import annotations

from typing import Any

from torch import Tensor

from npu_adapter.mcore.main_grad import placeholder
from npu_adapter.ops.grad_accumulation import accumulate


def weight_gradient(weight: Any, is_fused: bool, x: Tensor, grad_output: Tensor) -> Tensor | None:
    """Return what autograd is to get. With `is_fused`, the gradient goes into ``main_grad``."""
    # Megatron-FSDP makes its buffers during backward, and fills them from ``grad``.
    has_buffer = getattr(weight, "main_grad", None) is not None
    if not is_fused or not has_buffer or hasattr(weight, "__fsdp_param__"):
        return rows(grad_output).t() @ rows(x)
    accumulate(x, grad_output, weight.main_grad)
    return placeholder(weight) if hasattr(weight, "grad_added_to_main_grad") else None


def rows(x: Tensor) -> Tensor:
    return x.flatten(0, -2)
