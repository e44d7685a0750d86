"""Lets Ray schedule on emulated NPUs, which it cannot find under /dev."""

from __future__ import annotations

from collections.abc import Callable

import torch

from npu_adapter.patching.activation import activate


def count(original: Callable[[], int]) -> int:
    return torch.get_device_module("npu").device_count() if _is_emulated() else original()


def chip(original: Callable[[], str | None]) -> str | None:
    """Ray would ask CANN, and log a traceback for its absence."""
    return None if _is_emulated() else original()


def _is_emulated() -> bool:
    return activate().settings.emulate
