"""``npu_rotary_mul`` and its backward."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from npu_adapter.emulator.operators.definition import FLOATS, Gradient, define, require
from npu_adapter.emulator.operators.strides import count_hidden_copies


def _fits(x: Tensor, r: Tensor, layout: str, mode: str) -> bool:
    size = dict(zip(layout, x.shape, strict=True))
    batch, heads = size.get("B", 1), size["N"]
    if (max(batch, heads) if mode == "half" else batch * heads) >= 1000:
        return False
    broadcasts = ("BN", "N", "") if mode == "half" else ("BN",)
    return any(r.shape == tuple(1 if d in ones else size[d] for d in layout) for ones in broadcasts)


def _factors(x: Tensor, cos: Tensor, sin: Tensor, mode: str) -> tuple[Tensor, Tensor]:
    require(
        mode in ("half", "interleave"),
        f"The rotary_mode of npu_rotary_mul should be half or interleave, but got {mode}",
    )
    require(x.dim() in (3, 4), f"npu_rotary_mul takes 3 or 4 dimensions, not {x.dim()}")
    require(all(t.dtype in FLOATS for t in (x, cos, sin)), "npu_rotary_mul: unsupported dtype")
    require(x.shape[-1] % 2 == 0 and x.shape[-1] < 896, "npu_rotary_mul needs an even D below 896")
    layouts = ["TND"] if x.dim() == 3 else ["BNSD", "BSND", "SBND"]
    require(
        cos.shape == sin.shape and any(_fits(x, cos, layout, mode) for layout in layouts),
        f"npu_rotary_mul ({mode}) does not take {list(x.shape)} with r1 of {list(cos.shape)}",
    )
    require(
        x.is_meta or not any((r.abs() > 1).any() for r in (cos, sin)),
        "npu_rotary_mul needs r1 and r2 in [-1, 1]",
    )
    count_hidden_copies(x, cos, sin)
    return cos.to(x.dtype).float(), sin.to(x.dtype).float()


def _partners(x: Tensor, mode: str) -> tuple[Tensor, Tensor]:
    """For each element of a row, the index of the other one of its pair, and its sign."""
    index, half = torch.arange(x.shape[-1], device=x.device), x.shape[-1] // 2
    if mode == "half":
        return index.roll(half), torch.where(index < half, -1, 1)
    return index ^ 1, index % 2 * 2 - 1


def _forward(x: Tensor, r1: Tensor, r2: Tensor, mode: str, rotate: Tensor | None) -> Tensor:
    require(rotate is None, "the emulator lacks npu_rotary_mul's rotate matrix")
    cos, sin = _factors(x, r1, r2, mode)
    partner, sign = _partners(x, mode)
    return (x * cos + x[..., partner] * (sign * sin)).to(x.dtype)


def _backward(dy: Tensor, x: Tensor, r1: Tensor, r2: Tensor, mode: str) -> tuple[Tensor, ...]:
    require(dy.shape == x.shape, "npu_rotary_mul_backward: grad must be like the input")
    cos, sin = _factors(dy.to(x.dtype), r1, r2, mode)
    partner, sign = _partners(x, mode)
    dy = dy.to(x.dtype).float()
    dx = dy * cos + (dy * (sign * sin))[..., partner]
    dcos, dsin = ((dy * t).sum_to_size(r1.shape) for t in (x, x[..., partner] * sign))
    return dx.to(x.dtype), dcos.to(x.dtype), dsin.to(x.dtype)


def _formula(saved: Any, dy: Tensor) -> dict[str, Tensor]:
    require(
        not (saved.r1.requires_grad or saved.r2.requires_grad)
        or dy.numel() <= 1024 * saved.r1.numel(),
        "npu_rotary_mul: the gradients of r1 and r2 need B * N <= 1024",
    )
    grads = torch.ops.npu.npu_rotary_mul_backward(
        dy, saved.input, saved.r1, saved.r2, saved.rotary_mode
    )
    return dict(zip(("input", "r1", "r2"), grads, strict=True))


define(
    'npu_rotary_mul(Tensor input, Tensor r1, Tensor r2, str rotary_mode="half", '
    "Tensor? rotate=None) -> Tensor",
    _forward,
    gradient=Gradient(_formula, saves=("input", "r1", "r2")),
)
define(
    "npu_rotary_mul_backward(Tensor grad, Tensor input, Tensor r1, Tensor r2, "
    'str rotary_mode="half") -> (Tensor, Tensor, Tensor)',
    _backward,
)
