"""Splits a step's rows into those of decode and of prefill, and joins them again.

These are Megatron's Triton kernels of the same names. The position stays on the device, and rows
beyond the data, which Megatron leaves uninitialised, repeat a neighbour.
"""

from __future__ import annotations

import torch
from torch import Tensor

from npu_adapter.ops.ssm.slots import write_slots


def tensor_get_slice_after(
    input_tensor: Tensor, output_tensor: Tensor, pos_on_device: Tensor, check_bounds: bool = False
) -> None:
    rows = torch.arange(len(output_tensor), device=output_tensor.device) + pos_on_device[0]
    output_tensor.copy_(input_tensor.index_select(0, rows.clamp(max=len(input_tensor) - 1)))


def tensor_merge(
    tensor_a: Tensor,
    tensor_b: Tensor,
    pos_on_device: Tensor,
    output_tensor: Tensor | None = None,
    check_bounds: bool = False,
) -> None:
    output = tensor_a if output_tensor is None else output_tensor
    both, position = torch.cat([tensor_a, tensor_b]), pos_on_device[0]
    rows = torch.arange(len(output), device=output.device)
    rows = rows.where(rows < position, rows - position + len(tensor_a))
    output.copy_(both.index_select(0, rows.clamp(max=len(both) - 1)))


def tensor_masked_update(states: Tensor, idx: Tensor, new_states: Tensor) -> None:
    write_slots(states, idx, new_states)
