"""The Hadamard transform as one matmul. Heads are small, so that beats a launch for each level."""

from __future__ import annotations

import torch
from torch import Tensor

from npu_adapter.ops.device_cache import device_cache


def hadamard_transform(x: Tensor, scale: float = 1.0) -> Tensor:
    """Transform the last dimension, as if zeros padded it to a power of two."""
    wide = torch.promote_types(x.dtype, torch.float32)
    with torch.autocast(x.device.type, enabled=False):
        return (x.to(wide) @ _matrix(x.shape[-1], wide, x.device) * scale).to(x.dtype)


@device_cache(maxsize=8)
def _matrix(size: int, dtype: torch.dtype, device: torch.device) -> Tensor:
    with torch.inference_mode(False):
        matrix = torch.ones(1, 1, dtype=dtype, device="cpu")
        while len(matrix) < size:
            matrix = torch.cat([matrix.repeat(1, 2), torch.cat([matrix, -matrix], 1)])
        return matrix[:size, :size].contiguous().to(device)
