"""``_npu_dropout_gen_mask``, whose bits are also those that attention draws for itself."""

from __future__ import annotations

import math
from typing import Any

import torch
from torch import Tensor

from npu_adapter.emulator.operators.definition import define
from npu_adapter.emulator.operators.pages import Page

_WORD = 2**32 - 1
_SOURCE = Page(
    "_npu_dropout_gen_mask",
    "Ascend/op-plugin",
    "517f2e7",
    "op_plugin/ops/opapi/DropoutGenMaskKernelNpuOpApi.cpp",
)


def is_kept(positions: Tensor, p: float, seed: int, offset: int) -> Tensor:
    """A hash of each position, so that a part of a mask can be drawn without the rest."""
    state = positions + (hash((seed, offset)) >> 4)
    for _ in range(3):
        state = ((state ^ (state >> 16) ^ (state >> 32)) & _WORD) * 0x45D9F3B
    return (state ^ (state >> 16)) & _WORD >= round(p * 2**32)


def bits_at(mask: Tensor, positions: Tensor) -> Tensor:
    return (mask.flatten()[positions >> 3] >> (positions & 7) & 1).bool()


def _bytes_for(size: list[int]) -> int:
    return (math.prod(size) + 127) // 128 * 16


def _shapes(x: Tensor, size: list[int], p: float, *_: Any, **__: Any) -> Tensor:
    _SOURCE.require(0 <= p <= 1, f"dropout probability has to be between 0 and 1, but got {p}")
    return x.new_empty(_bytes_for(size), dtype=torch.uint8)


def _generate(x: Tensor, size: list[int], p: float, seed: int, offset: int, **_: Any) -> Tensor:
    positions = torch.arange(len(_shapes(x, size, p)) * 8, device="cpu").view(-1, 8)
    return (is_kept(positions, p, seed, offset).long() << positions[:1]).sum(1).to(torch.uint8)


define(
    "_npu_dropout_gen_mask.Tensor(Tensor input, int[] size, float p, int seed, int offset, *, "
    "bool? parallel=True, bool? sync=None) -> Tensor",
    _generate,
    shapes=_shapes,
)
