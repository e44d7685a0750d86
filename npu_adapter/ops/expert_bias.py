"""Adds each expert's bias to its rows, as a matmul with a matrix that marks each row's expert.

The launches do not grow with the experts, and the biases' gradients are summed in float32.
"""

from __future__ import annotations

from collections.abc import Sequence
from itertools import accumulate

import torch
from torch import Tensor

from npu_adapter.ops.group_ends import upload


def add_expert_bias(
    rows: Tensor, biases: Sequence[Tensor], counts: Sequence[int], weights: Tensor | None = None
) -> Tensor:
    """`rows` lie in the order of their experts. `weights` (``[rows, 1]``) scale the biases."""
    if len(counts) != len(biases) or sum(counts) != len(rows):
        raise ValueError(
            f"{len(counts)} experts have {sum(counts)} rows in all, but there are "
            f"{len(biases)} biases and {len(rows)} rows."
        )
    bounds = [0, *accumulate(counts)]
    edges = torch.tensor(bounds) if rows.is_cpu else upload(bounds, rows.device)
    row = torch.arange(len(rows), device=rows.device).unsqueeze(1)
    marks = ((row >= edges[:-1]) & (row < edges[1:])).to(rows.dtype)
    if weights is not None:
        marks = marks * weights.to(rows.dtype)
    with torch.autocast(rows.device.type, enabled=False):
        return torch.addmm(rows, marks, torch.stack(list(biases)).to(rows.dtype))
