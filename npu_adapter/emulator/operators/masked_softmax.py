"""``npu_scaled_masked_softmax`` and its backward."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from npu_adapter.emulator.chips import A5
from npu_adapter.emulator.operators.definition import FLOATS, Gradient, define
from npu_adapter.emulator.operators.pages import BEFORE_A5, nn_page, plugin_page
from npu_adapter.emulator.operators.strides import count_hidden_copies

_NAME = "npu_scaled_masked_softmax"
_PLUGIN = plugin_page(_NAME)
# Only on an A5 does torch_npu call these two.
_FORWARD = nn_page(_NAME, "vfusion/scaled_masked_softmax_v2", "ScaledMaskedSoftmax")
_BACKWARD = nn_page(_NAME, "vfusion/scaled_masked_softmax_grad_v2", "ScaledMaskedSoftmaxBackward")


def _check(x: Tensor, mask: Tensor, fixed_triu_mask: bool) -> None:
    _PLUGIN.require(not fixed_triu_mask, "it does not support fixed_triu_mask")
    _PLUGIN.require(x.dtype in FLOATS and x.dim() == 4, "it takes four dimensions of floats")
    _PLUGIN.require(
        all(32 <= size <= 4096 and size % 32 == 0 for size in x.shape[2:]),
        f"the last two sizes must be multiples of 32 from 32 to 4096, not {list(x.shape)}",
        on=BEFORE_A5,
    )
    _PLUGIN.require(mask.dtype == torch.bool, "it needs a bool mask")
    _PLUGIN.require(torch.broadcast_shapes(x.shape, mask.shape) == x.shape, "the mask is too big")
    _FORWARD.require(0 < x.shape[3] <= 4096, "the last size must be 1 to 4096", on=[A5])
    _FORWARD.require(
        mask.shape[2:] == x.shape[2:], "the mask broadcasts only over batch and heads", on=[A5]
    )
    count_hidden_copies(x, mask)


def _forward(x: Tensor, mask: Tensor, scale: float, fixed_triu_mask: bool) -> Tensor:
    _check(x, mask, fixed_triu_mask)
    logits = torch.where(mask, -10000.0, x.float() * scale)
    powers = (logits - logits.amax(-1, keepdim=True)).exp()
    return (powers / powers.sum(-1, keepdim=True)).to(x.dtype)


def _backward(dy: Tensor, y: Tensor, mask: Tensor, scale: float, fixed_triu_mask: bool) -> Tensor:
    _check(y, mask, fixed_triu_mask)
    _BACKWARD.require(dy.shape == y.shape and dy.dtype == y.dtype, "y_grad must be like y")
    weighted = dy.float() * y
    return ((weighted - y * weighted.sum(-1, keepdim=True)) * scale * ~mask).to(y.dtype)


def _formula(saved: Any, dy: Tensor) -> dict[str, Tensor]:
    arguments = saved.result0, saved.mask, saved.scale, saved.fixed_triu_mask
    return {"x": torch.ops.npu.npu_scaled_masked_softmax_backward(dy, *arguments)}


define(
    "npu_scaled_masked_softmax(Tensor x, Tensor mask, Scalar scale=1, bool fixed_triu_mask=False) "
    "-> Tensor",
    _forward,
    gradient=Gradient(_formula, saves=("result0", "mask")),
)
define(
    "npu_scaled_masked_softmax_backward(Tensor y_grad, Tensor y, Tensor mask, Scalar scale, "
    "bool fixed_triu_mask) -> Tensor",
    _backward,
)
