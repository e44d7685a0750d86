"""Megatron's Triton kernels that copy Mamba's states into the prefix cache."""

from __future__ import annotations

import torch
from torch import Tensor


def scatter_intermediate_ssm(
    states: Tensor, chunk_indices: Tensor, real_count_gpu: Tensor, out: Tensor
) -> None:
    """For prefix caching: copies the states after the chosen chunks."""
    count = int(real_count_gpu)
    out[:count] = states.index_select(0, chunk_indices[:count])


def scatter_intermediate_conv(
    src: Tensor, abs_positions: Tensor, real_count_gpu: Tensor, out: Tensor, d_conv: int
) -> None:
    """For prefix caching: copies the `d_conv` inputs before each position."""
    count = int(real_count_gpu)
    places = abs_positions[:count, None] + torch.arange(-d_conv, 0, device=src.device)
    windows = src[0].index_select(0, places.clamp(0, src.shape[1] - 1).flatten())
    out[:count] = windows.view(count, d_conv, src.shape[2]).transpose(1, 2)
