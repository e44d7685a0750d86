"""``npu_rotary_mul`` and its backward."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from npu_adapter.emulator.chips import A5, current_chip
from npu_adapter.emulator.operators.definition import FLOATS, Gradient, define, require
from npu_adapter.emulator.operators.pages import BEFORE_A5, Page, plugin_page, transformer_page
from npu_adapter.emulator.operators.strides import count_hidden_copies

_FOLDER, _API = "posembedding/rotary_position_embedding", "RotaryPositionEmbedding"
_PLUGIN = plugin_page("npu_rotary_mul")
_FORWARD = transformer_page("npu_rotary_mul", "04193ab", _FOLDER, _API)
_BACKWARD = transformer_page("npu_rotary_mul_backward", "11af889", f"{_FOLDER}_grad", f"{_API}Grad")
_VECTOR_CORES = 48


def _fits(page: Page, x: Tensor, r: Tensor, layout: str, mode: str) -> bool:
    """On an A2 or A3. The kernel tells the layout from the shapes, so any that fits will do."""
    size = dict(zip(layout, x.shape, strict=True))
    batch, heads = size.get("B", 1), size["N"]
    if (max(batch, heads) if mode == "half" else batch * heads) >= 1000:
        return False

    def is_shared_by(dims: str) -> bool:
        return r.shape == tuple(1 if d in dims else size[d] for d in layout)

    if mode != "half":
        return is_shared_by("BN")
    if is_shared_by("BN"):
        return page is _BACKWARD or layout != "BNSD" or _is_long_enough(x)
    if is_shared_by("N") and page is _BACKWARD and layout in ("BNSD", "BSND"):
        return batch < size["S"]
    return is_shared_by("N") or is_shared_by("")


def _is_long_enough(x: Tensor) -> bool:
    batch, heads, length, width = x.shape
    if min(batch, heads, length) == 1:
        return True  # rope_rotate_half_tiling.cpp takes these for other layouts.
    if width // 2 * x.itemsize % 32 == 0:
        return batch * heads <= 8 * length
    return 2 * batch * heads <= -(-length // _VECTOR_CORES) or width >= 80


def _factors(page: Page, x: Tensor, cos: Tensor, sin: Tensor, mode: str) -> tuple[Tensor, Tensor]:
    _PLUGIN.require(
        mode in ("half", "interleave"), f"rotary_mode should be half or interleave, but got {mode}"
    )
    page.require(x.dim() in (3, 4), f"it takes 3 or 4 dimensions, not {x.dim()}")
    page.require(all(t.dtype in FLOATS for t in (x, cos, sin)), "unsupported dtype")
    width = x.shape[-1]
    page.require(width % 2 == 0 and width < 896, "it needs an even D below 896", on=BEFORE_A5)
    page.require(width % 2 == 0 and width <= 1024, "it needs an even D up to 1024", on=[A5])
    if current_chip() is not A5:
        layouts = ["TND"] if x.dim() == 3 else ["BNSD", "BSND", "SBND"]
        fits = any(_fits(page, x, cos, layout, mode) for layout in layouts)
    else:
        whole = {x.dim() - 1, *([0] if x.dim() == 3 else [])}
        fits = cos.dim() == x.dim() and all(
            own == x.shape[i] or (own == 1 and i not in whole) for i, own in enumerate(cos.shape)
        )
    page.require(
        fits and cos.shape == sin.shape,
        f"this mode ({mode}) does not take {list(x.shape)} with r1 of {list(cos.shape)}",
    )
    _PLUGIN.require(
        x.is_meta or not any((r.abs() > 1).any() for r in (cos, sin)),
        "it needs r1 and r2 in [-1, 1]",
        on=BEFORE_A5,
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
    cos, sin = _factors(_FORWARD, x, r1, r2, mode)
    partner, sign = _partners(x, mode)
    return (x * cos + x[..., partner] * (sign * sin)).to(x.dtype)


def _backward(dy: Tensor, x: Tensor, r1: Tensor, r2: Tensor, mode: str) -> tuple[Tensor, ...]:
    _BACKWARD.require(dy.shape == x.shape, "grad must be like the input")
    cos, sin = _factors(_BACKWARD, dy.to(x.dtype), r1, r2, mode)
    partner, sign = _partners(x, mode)
    dy = dy.to(x.dtype).float()
    dx = dy * cos + (dy * (sign * sin))[..., partner]
    dcos, dsin = ((dy * t).sum_to_size(r1.shape) for t in (x, x[..., partner] * sign))
    return dx.to(x.dtype), dcos.to(x.dtype), dsin.to(x.dtype)


def _formula(saved: Any, dy: Tensor) -> dict[str, Tensor]:
    _BACKWARD.require(
        not (saved.r1.requires_grad or saved.r2.requires_grad)
        or dy.numel() <= 1024 * saved.r1.numel(),
        "the gradients of r1 and r2 need B * N <= 1024",
        on=BEFORE_A5,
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
