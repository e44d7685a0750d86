"""The card's fused kernels read dense tensors, so a strided operand costs one more launch."""

from __future__ import annotations

from torch import Tensor

from npu_adapter.emulator.operators.definition import count_launch


def count_hidden_copies(*operands: Tensor) -> None:
    for operand in operands:
        if not operand.is_meta and not operand.is_contiguous():
            count_launch("contiguous")
