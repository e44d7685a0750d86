"""Scale, mask and softmax in one, on ``npu_scaled_masked_softmax``."""

from __future__ import annotations

from collections.abc import Hashable
from typing import Any

import torch
import torch_npu
from torch import Tensor

from npu_adapter.ops.derivatives import first_order_only
from npu_adapter.ops.fallback import falls_back, why_not_kernel_input
from npu_adapter.ops.guard import rounded, rowwise


def masked_softmax(scores: Tensor, mask: Tensor, scale: float = 1.0) -> Tensor:
    """Softmax over the keys of ``[b, n, sq, sk]``. `mask` is True where a key is hidden."""
    sizes = zip(reversed(mask.shape), reversed(scores.shape), strict=False)
    if mask.dtype != torch.bool or mask.dim() > 4 or any(m not in (1, s) for m, s in sizes):
        raise ValueError(
            f"The attention mask is {mask.dtype} {list(mask.shape)}. Pass a bool tensor that "
            f"broadcasts to {list(scores.shape)}."
        )
    if falls_back("npu_scaled_masked_softmax", _why_not(scores)):
        wide = scores.to(torch.promote_types(scores.dtype, torch.float32))
        logits = (wide * scale).masked_fill(mask, rowwise.MASKED_SCORE)
        return logits.softmax(-1).to(scores.dtype)
    mask = mask[(None,) * (4 - mask.dim())].expand(-1, -1, *scores.shape[2:])
    return _Softmax.apply(scores.contiguous(), mask.contiguous(), scale)


def _why_not(scores: Tensor) -> str | None:
    if not scores.numel() or any(size % 32 or size > 4096 for size in scores.shape[2:]):
        return "the sequence lengths are not multiples of 32 up to 4096"
    return why_not_kernel_input(scores)


def _kind(scores: Tensor, *others: Any) -> Hashable:
    mask = others[-2]
    return scores.dtype, *map(rounded, scores.shape), len(mask) == 1, mask.shape[1] == 1


_forward = rowwise.by_rows(
    "npu_scaled_masked_softmax",
    "masked_softmax",
    lambda *args: torch_npu.npu_scaled_masked_softmax(*args, False),
    rowwise.softmax,
    _kind,
)
_backward = rowwise.by_rows(
    "npu_scaled_masked_softmax_backward",
    "masked_softmax",
    lambda *args: torch.ops.npu.npu_scaled_masked_softmax_backward(*args, False),
    rowwise.softmax_backward,
    _kind,
)


class _Softmax(torch.autograd.Function):
    """As torch_npu's own formula, whose launch of the backward kernel could not be checked."""

    @staticmethod
    def forward(ctx: Any, scores: Tensor, mask: Tensor, scale: float) -> Tensor:
        result = _forward(scores, mask, scale)
        ctx.save_for_backward(result, mask)
        ctx.scale = scale
        return result

    @staticmethod
    @first_order_only("The fused softmax", "pass --no-masked-softmax-fusion")
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        return _backward(grad, *ctx.saved_tensors, ctx.scale), None, None
