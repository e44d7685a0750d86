"""``npu_gelu`` and its backward. Unlike the stock operators, they heed ``approximate``."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from npu_adapter.emulator.operators.definition import FLOATS, Gradient, define, require


def _check(x: Tensor, approximate: str) -> None:
    require(approximate in ("none", "tanh"), "approximate argument must be either none or tanh.")
    require(x.dtype in FLOATS, f"npu_gelu does not support {x.dtype}")


def _forward(x: Tensor, *, approximate: str) -> Tensor:
    _check(x, approximate)
    return torch.ops.aten.gelu(x, approximate=approximate)


def _backward(dy: Tensor, x: Tensor, *, approximate: str) -> Tensor:
    _check(x, approximate)
    return torch.ops.aten.gelu_backward(dy, x, approximate=approximate)


def _formula(saved: Any, dy: Tensor) -> dict[str, Tensor]:
    backward = torch.ops.npu.npu_gelu_backward
    return {"input": backward(dy, saved.input, approximate=saved.approximate)}


define(
    "npu_gelu(Tensor input, *, str approximate='none') -> Tensor",
    _forward,
    gradient=Gradient(_formula, saves=("input",)),
)
define(
    "npu_gelu_backward(Tensor grad_output, Tensor input, *, str approximate='none') -> Tensor",
    _backward,
)
