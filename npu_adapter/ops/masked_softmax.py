"""Scale, mask and softmax in one, on ``npu_scaled_masked_softmax``."""

from __future__ import annotations

import torch
import torch_npu
from torch import Tensor

from npu_adapter.ops.derivatives import refuse_second_derivative
from npu_adapter.ops.fallback import falls_back, why_not_kernel_input

_MASKED_SCORE = -10000.0  # The kernel's, and Megatron's.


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
        return (wide * scale).masked_fill(mask, _MASKED_SCORE).softmax(-1).to(scores.dtype)
    mask = mask[(None,) * (4 - mask.dim())].expand(-1, -1, *scores.shape[2:])
    result = torch_npu.npu_scaled_masked_softmax(
        scores.contiguous(), mask.contiguous(), scale, False
    )
    refuse_second_derivative(result, "The fused softmax", "pass --no-masked-softmax-fusion")
    return result


def _why_not(scores: Tensor) -> str | None:
    if not scores.numel() or any(size % 32 or size > 4096 for size in scores.shape[2:]):
        return "the sequence lengths are not multiples of 32 up to 4096"
    return why_not_kernel_input(scores)
