"""Megatron's multi-tensor functions, with Apex's signatures."""

from __future__ import annotations

from typing import Any

from npu_adapter.ops import optimizer_step


def l2_norm(chunk_size: int, noop_flag: Any, tensor_lists: Any, per_tensor: bool, *_: Any) -> Any:
    return optimizer_step.l2_norm([tensor for tensors in tensor_lists for tensor in tensors]), None


def scale(chunk_size: int, noop_flag: Any, tensor_lists: Any, scale: Any) -> None:
    # The NPU multiplies a list by a number, but not by a tensor.
    optimizer_step.scale_into(tensor_lists[0], tensor_lists[1], float(scale))


def copy(this: Any, that: Any, overflow_buf: Any = None) -> None:
    if overflow_buf is not None:
        overflow_buf.zero_()
    optimizer_step.scale_into(this, that, 1)
