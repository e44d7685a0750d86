"""What ``deterministic_mode`` takes on an NPU."""

from __future__ import annotations

import os
from typing import Any

import torch

from npu_adapter.errors import SettingsError


def before_megatrons_check(args: Any) -> None:
    if getattr(args, "deterministic_mode", False):
        os.environ.setdefault("NCCL_ALGO", "Ring")  # Only Megatron's check reads it.
        turn_on_if_asked(args)


def turn_on_if_asked(config: Any) -> None:
    if not config.deterministic_mode:
        return
    chosen = os.environ.setdefault("HCCL_DETERMINISTIC", "true")
    if chosen.lower() not in ("true", "strict"):
        raise SettingsError(
            f"Deterministic mode needs HCCL's sums in a fixed order, but HCCL_DETERMINISTIC is "
            f"{chosen!r}. Unset it, or set it to true."
        )
    # torch_npu hands this on to CANN, and to an HCCL that has read its variables already.
    if not torch.are_deterministic_algorithms_enabled():
        torch.use_deterministic_algorithms(True)
