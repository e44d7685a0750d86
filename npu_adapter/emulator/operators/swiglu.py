"""``npu_swiglu`` and its backward."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from npu_adapter.emulator.operators.definition import FLOATS, Gradient, define
from npu_adapter.emulator.operators.pages import BETA, nn_page, plugin_page

_FORWARD = plugin_page("npu_swiglu", BETA)
# This page also asks for rows of 64n bytes. swi_glu_tiling.cpp asks that only of the 310P.
_BACKWARD = nn_page("npu_swiglu_backward", "activation/swi_glu_grad", "SwiGluGrad")


def _halves(x: Tensor, dim: int) -> tuple[Tensor, ...]:
    _FORWARD.require(1 <= x.dim() <= 8, f"it takes 1 to 8 dimensions, not {x.dim()}")
    _FORWARD.require(x.dtype in FLOATS, f"it does not support {x.dtype}")
    _FORWARD.require(x.shape[dim] % 2 == 0, f"it needs an even size on dimension {dim}")
    _FORWARD.require(x.numel(), "it does not support empty tensors")
    _FORWARD.require(x.is_contiguous(), "it does not support non-contiguous tensors")
    return x.float().chunk(2, dim)


def _forward(x: Tensor, dim: int) -> Tensor:
    a, b = _halves(x, dim)
    return (a * a.sigmoid() * b).to(x.dtype)


def _backward(dy: Tensor, x: Tensor, dim: int) -> Tensor:
    a, b = _halves(x, dim)
    _BACKWARD.require(dy.shape == a.shape and dy.dtype == x.dtype, "dy must be like y")
    _BACKWARD.require(dy.is_contiguous(), "dy must be contiguous")
    sigmoid = a.sigmoid()
    da = dy * b * sigmoid * (1 + a - a * sigmoid)
    return torch.cat([da, dy * a * sigmoid], dim).to(x.dtype)


def _formula(saved: Any, dy: Tensor) -> dict[str, Tensor]:
    return {"input": torch.ops.npu.npu_swiglu_backward(dy.contiguous(), saved.input, saved.dim)}


define(
    "npu_swiglu(Tensor input, int dim=-1) -> Tensor",
    _forward,
    gradient=Gradient(_formula, saves=("input",)),
)
define("npu_swiglu_backward(Tensor grad_output, Tensor input, int dim=-1) -> Tensor", _backward)
