"""``npu_rms_norm`` and its backward."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from npu_adapter.emulator.operators.definition import FLOATS, Gradient, define, require
from npu_adapter.emulator.operators.unordered import in_finishing_order


def _normalised_dims(x: Tensor, gamma: Tensor) -> tuple[int, ...]:
    require(2 <= x.dim() <= 8, f"npu_rms_norm takes 2 to 8 dimensions, not {x.dim()}")
    require(x.dtype in FLOATS, f"npu_rms_norm does not support {x.dtype}")
    require(
        gamma.dtype in (x.dtype, torch.float32),
        f"npu_rms_norm needs gamma in float32 or in the input's {x.dtype}, not {gamma.dtype}",
    )
    require(
        gamma.dim() > 0 and x.shape[-gamma.dim() :] == gamma.shape,
        f"npu_rms_norm: gamma {list(gamma.shape)} does not end the input's shape {list(x.shape)}",
    )
    return tuple(range(-gamma.dim(), 0))


def _forward(x: Tensor, gamma: Tensor, epsilon: float) -> tuple[Tensor, Tensor]:
    wide = x.float()
    rstd = torch.rsqrt(wide.square().mean(_normalised_dims(x, gamma), keepdim=True) + epsilon)
    return (wide * rstd * gamma.float()).to(x.dtype), rstd


def _backward(dy: Tensor, x: Tensor, gamma: Tensor, rstd: Tensor) -> tuple[Tensor, Tensor]:
    dims = _normalised_dims(x, gamma)
    require(dy.shape == x.shape and dy.dtype == x.dtype, "npu_rms_norm_backward: dy must be like x")
    require(rstd.dtype == torch.float32, "npu_rms_norm_backward: rstd must be float32")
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
