"""``npu_gelu`` and its backward. Unlike the stock operators, they heed ``approximate``."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from npu_adapter.emulator.operators.definition import FLOATS, Gradient, define
from npu_adapter.emulator.operators.pages import Page, nn_page

_FORWARD = nn_page("npu_gelu", "activation/gelu_v2", "GeluV2")
_BACKWARD = nn_page("npu_gelu_backward", "activation/gelu_grad_v2", "GeluBackwardV2")


def _check(page: Page, approximate: str, *operands: Tensor) -> None:
    page.require(
        approximate in ("none", "tanh"), "approximate argument must be either none or tanh."
    )
    for x in operands:
        page.require(x.dtype in FLOATS, f"it does not support {x.dtype}")
        page.require(x.dim() <= 8, f"it takes at most 8 dimensions, not {x.dim()}")


def _forward(x: Tensor, *, approximate: str) -> Tensor:
    _check(_FORWARD, approximate, x)
    return torch.ops.aten.gelu(x, approximate=approximate)


def _backward(dy: Tensor, x: Tensor, *, approximate: str) -> Tensor:
    _check(_BACKWARD, approximate, dy, x)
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
