"""fp32 optimizer state that is kept in 16 bits."""

from __future__ import annotations

import torch
from torch import Tensor

_EXPONENT = 0x7F800000
_LARGEST_FP16 = 65504.0


def join(weight: Tensor, remainder: Tensor) -> Tensor:
    """Return the fp32 master of a bf16 weight, which lies `remainder` fp32 steps from it."""
    master = weight.float()
    master.view(torch.int32).add_(remainder.int())
    return master


def split(master: Tensor, weight: Tensor, remainder: Tensor) -> None:
    """Write the weight, rounded to nearest even as ever, and the remainder. Spoils `master`.

    A tie that rounds down leaves 32768, one more than int16 holds. That master loses its last bit.
    """
    weight.copy_(master)
    steps = master.view(torch.int32).sub_(weight.float().view(torch.int32))
    remainder.copy_(steps.clamp_(-32768, 32767))


def widen(stored: Tensor, scale: Tensor | None) -> Tensor:
    """Return the values in fp32. Those that are stored so are not copied."""
    return stored.float() if scale is None else stored.float().mul_(scale)


def narrow(values: Tensor, stored: Tensor, scale: Tensor | None) -> None:
    """The reverse of `widen`. Spoils `values`.

    A squared gradient underflows in fp16, so the largest value is scaled into fp16's top binade.
    The scale is a power of two, and what was widened narrows to the same bits again.
    """
    if scale is not None:
        largest = values.abs().amax(0, keepdim=True).clamp_(min=2.0**-100)
        binade = largest.view(torch.int32).bitwise_and_(_EXPONENT).view(torch.float32)
        torch.mul(binade, 2.0**-15, out=scale)
        values.div_(scale).clamp_(-_LARGEST_FP16, _LARGEST_FP16)
    if values is not stored:
        stored.copy_(values)
