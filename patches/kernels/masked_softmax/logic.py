"""Megatron's ``FusedScaleMaskSoftmax`` without its CUDA extensions."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from npu_adapter.ops.device_cache import device_cache
from npu_adapter.ops.fallback import falls_back
from npu_adapter.ops.masked_softmax import masked_softmax
from npu_adapter.patching import Original


def forward(
    original: Original,
    self: Any,
    input: Tensor,
    mask: Tensor | None,
    softmax_offset: Tensor | None = None,
) -> Tensor:
    """The result is that of Megatron's torch route, whose CUDA kernels ignore some masks."""
    if not self.scaled_masked_softmax_fusion or _has_extras(self, softmax_offset):
        offset = () if softmax_offset is None else (softmax_offset,)
        return self.forward_torch_softmax(input, mask, *offset)
    queries, keys = input.shape[2:]
    if mask is None and self.attn_mask_type.name == "causal" and queries == keys:
        mask = _future(queries, input.device)
    if mask is None:
        return self.forward_torch_softmax(input, mask)
    probabilities = masked_softmax(input, mask, 1.0 if self.scale is None else self.scale)
    if self.input_in_float16 and self.softmax_in_fp32:
        return probabilities.to(torch.float16 if self.input_in_fp16 else torch.bfloat16)
    return probabilities


def _has_extras(module: Any, softmax_offset: Tensor | None) -> bool:
    plain = softmax_offset is None and getattr(module, "window_size", None) is None
    return falls_back("npu_scaled_masked_softmax", None if plain else "there is a window or a sink")


@device_cache(maxsize=2)
def _future(length: int, device: torch.device) -> Tensor:
    with torch.inference_mode(False):
        return torch.ones(1, 1, length, length, dtype=torch.bool, device=device).triu(1)
