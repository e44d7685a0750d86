"""``x[mask] = number`` as a masked fill.

torch_npu turns the mask into indices, for which the host waits, and many writes by index then run
on the AI CPU.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode


class MaskedFills(TorchFunctionMode):
    """Within it, those assignments are fills. For the short functions of others that make them."""

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        if func is Tensor.__setitem__:
            tensor, index, value = args
            mask, *rest = index if isinstance(index, tuple) and index else (index,)
            if (
                isinstance(mask, Tensor)
                and mask.dtype == torch.bool
                and mask.shape == tensor.shape[: mask.dim()]
                and all(isinstance(part, slice) and part == slice(None) for part in rest)
                and isinstance(value, int | float)
            ):
                _fill(tensor, mask[(..., *[None] * (tensor.dim() - mask.dim()))], value)
                return None
        return func(*args, **(kwargs or {}))


def _fill(tensor: Tensor, mask: Tensor, value: float) -> None:
    if tensor.dtype in (torch.int64, torch.uint8):  # masked_fill would take them to the AI CPU.
        torch.where(mask, tensor.new_full((), value), tensor, out=tensor)
    else:
        tensor.masked_fill_(mask, value)
