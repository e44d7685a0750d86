"""Hugging Face's FP8 weights, dequantized on the host as they are read, and so on any chip."""

from __future__ import annotations

import functools
import json
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from npu_adapter.errors import CheckpointError
from npu_adapter.patching import Original

_SCALE = "_scale_inv"


def dequantized(original: Original, self: Any) -> dict[str, Any]:
    """Around ``get_state_dict``. mcore-bridge's own dequantizer is TransformerEngine's."""
    state = original(self)
    # DeepSeek's engram tables are read in slices, by a dequantizer that needs only torch.
    scaled = [key for key in state if key + _SCALE in state and ".engram." not in key]
    block = _block_of(Path(self.hf_model_dir)) if scaled else []
    for key in scaled:
        load = functools.partial(_load, key, state[key], state.pop(key + _SCALE), block)
        state[key] = type(state[key])(loader=load)
    return state


def _block_of(folder: Path) -> list[int]:
    path = folder / "config.json"
    config = json.loads(path.read_text(encoding="utf-8-sig")) if path.exists() else {}
    return (config.get("quantization_config") or {}).get("weight_block_size") or [128, 128]


def _load(key: str, weight: Any, scales: Any, block: list[int]) -> Tensor:
    values, scale = weight.load().to(torch.float32, copy=True), scales.load()
    if scale.dtype == torch.uint8:
        scale = scale.view(torch.float8_e8m0fnu)
    scale, (*experts, height, width) = scale.float(), values.shape
    if scale.numel() == values.shape[:-2].numel():
        return values.mul_(scale.view(*experts, 1, 1))
    if list(scale.shape) != [*experts, -(-height // block[0]), -(-width // block[1])]:
        raise CheckpointError(
            f"{key} is {list(values.shape)} and has {list(scale.shape)} scales, which is not one "
            f"for each block of {block}. Correct weight_block_size in the model's config.json."
        )
    by_column = scale.repeat_interleave(block[1], -1)[..., :width]
    for rows, factors in zip(values.split(block[0], -2), by_column.split(1, -2), strict=True):
        rows.mul_(factors)
    return values
