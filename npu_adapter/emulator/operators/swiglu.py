"""``npu_swiglu`` and its backward."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from npu_adapter.emulator.operators.definition import FLOATS, Gradient, define, require


def _halves(x: Tensor, dim: int) -> tuple[Tensor, ...]:
    require(1 <= x.dim() <= 8, f"npu_swiglu takes 1 to 8 dimensions, not {x.dim()}")
    require(x.dtype in FLOATS, f"npu_swiglu does not support {x.dtype}")
    require(x.shape[dim] % 2 == 0, f"npu_swiglu needs an even size on dimension {dim}")
    require(x.numel(), "npu_swiglu does not support empty tensors")
    require(x.is_contiguous(), "npu_swiglu does not support non-contiguous tensors")
    return x.float().chunk(2, dim)


def _forward(x: Tensor, dim: int) -> Tensor:
    a, b = _halves(x, dim)
    return (a * a.sigmoid() * b).to(x.dtype)


def _backward(dy: Tensor, x: Tensor, dim: int) -> Tensor:
    a, b = _halves(x, dim)
    require(dy.shape == a.shape and dy.dtype == x.dtype, "npu_swiglu_backward: dy must be like y")
    sigmoid = a.sigmoid()
    da = dy * b * sigmoid * (1 + a - a * sigmoid)
    return torch.cat([da, dy * a * sigmoid], dim).to(x.dtype)


def _formula(saved: Any, dy: Tensor) -> dict[str, Tensor]:
    return {"input": torch.ops.npu.npu_swiglu_backward(dy, saved.input, saved.dim)}


define(
    "npu_swiglu(Tensor input, int dim=-1) -> Tensor",
    _forward,
    gradient=Gradient(_formula, saves=("input",)),
)
define("npu_swiglu_backward(Tensor grad_output, Tensor input, int dim=-1) -> Tensor", _backward)
