"""Keeps the Mamba mixer from decoding with copies of weights that have changed since."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from torch import Tensor

from npu_adapter.patching.in_call import swapped


def live_decay(original: Callable[..., Tensor], self: Any) -> Tensor:
    """In training mode upstream reads the parameter. No write to it can be detected for sure."""
    with swapped(self, training=True):
        return original(self)
