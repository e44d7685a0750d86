"""``npu_rms_norm`` and its backward."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from npu_adapter.emulator.operators.definition import FLOATS, Gradient, define
from npu_adapter.emulator.operators.pages import BETA, nn_page, plugin_page
from npu_adapter.emulator.operators.unordered import in_finishing_order

_PLUGIN = plugin_page("npu_rms_norm", BETA)
_FORWARD = nn_page("npu_rms_norm", "norm/rms_norm", "RmsNorm")
_BACKWARD = nn_page("npu_rms_norm_backward", "norm/rms_norm_grad", "RmsNormGrad")


def _normalised_dims(x: Tensor, gamma: Tensor) -> tuple[int, ...]:
    _PLUGIN.require(2 <= x.dim() <= 8, f"it takes 2 to 8 dimensions, not {x.dim()}")
    _FORWARD.require(x.dtype in FLOATS, f"it does not support {x.dtype}")
    _FORWARD.require(
        gamma.dtype in (x.dtype, torch.float32),
        f"it needs gamma in float32 or in the input's {x.dtype}, not {gamma.dtype}",
    )
    _FORWARD.require(
        gamma.dim() > 0 and x.shape[-gamma.dim() :] == gamma.shape,
        f"gamma {list(gamma.shape)} does not end the input's shape {list(x.shape)}",
    )
    return tuple(range(-gamma.dim(), 0))


def _forward(x: Tensor, gamma: Tensor, epsilon: float) -> tuple[Tensor, Tensor]:
    _FORWARD.require(gamma.numel(), "gamma must not be empty")
    wide = x.float()
    rstd = torch.rsqrt(wide.square().mean(_normalised_dims(x, gamma), keepdim=True) + epsilon)
    return (wide * rstd * gamma.float()).to(x.dtype), rstd


def _backward(dy: Tensor, x: Tensor, gamma: Tensor, rstd: Tensor) -> tuple[Tensor, Tensor]:
    dims = _normalised_dims(x, gamma)
    _BACKWARD.require(dy.shape == x.shape and dy.dtype == x.dtype, "dy must be like x")
    _BACKWARD.require(gamma.dim() <= 7, "gamma takes at most 7 dimensions")
    _BACKWARD.require(rstd.dtype == torch.float32, "rstd must be float32")
    _BACKWARD.require(rstd.numel() == x.shape[: dims[0]].numel(), "rstd needs one number a row")
    normalised = x.float() * rstd
    scaled = dy.float() * gamma.float()
    dx = (scaled - normalised * (scaled * normalised).mean(dims, keepdim=True)) * rstd
    (terms,) = in_finishing_order((dy.float() * normalised)[None].flatten(0, dims[0] - 1))
    return dx.to(x.dtype), terms.sum(0)


def _formula(saved: Any, dy: Tensor) -> dict[str, Tensor]:
    dx, dgamma = torch.ops.npu.npu_rms_norm_backward(dy, saved.input, saved.gamma, saved.result1)
    return {"input": dx, "gamma": dgamma}


define(
    "npu_rms_norm(Tensor input, Tensor gamma, float epsilon=1e-06) -> (Tensor, Tensor)",
    _forward,
    gradient=Gradient(_formula, saves=("input", "gamma", "result1")),
)
define(
    "npu_rms_norm_backward(Tensor dy, Tensor input, Tensor gamma, Tensor rstd) -> (Tensor, Tensor)",
    _backward,
)
