"""Rotary embedding of the tokens that go into a cache."""

from __future__ import annotations

import torch
from torch import Tensor

from npu_adapter.ops.rope import rotate


def rotate_by_table(
    t: Tensor, cos: Tensor, sin: Tensor, rotary_interleaved: bool = False
) -> Tensor:
    """Rotate ``[s, b, n, d]`` by tables that have a column for each pair, and end with its tokens.

    Without flash-attn, Megatron's own function takes the tables for angles.
    """
    if len(cos) < len(t):
        raise ValueError(
            "With flash_decode, Megatron rotates only one token at a time after the prompt, "
            f"but got {len(t)}. Turn flash_decode off."
        )
    cos, sin = (
        torch.stack([table[-len(t) :].to(t)] * 2, -1 if rotary_interleaved else -2).view(
            len(t), 1, 1, -1
        )
        for table in (cos, sin)
    )
    width = cos.shape[-1]
    rotated = rotate(t[..., :width], cos, sin, rotary_interleaved)
    return rotated if width == t.shape[-1] else torch.cat([rotated, t[..., width:]], -1)
