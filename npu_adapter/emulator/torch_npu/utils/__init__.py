"""``torch_npu.utils``. There are no launch threads here to bind to cores."""

from __future__ import annotations

from ..npu.utils import get_cann_version

__all__ = ["get_cann_version", "reset_thread_affinity", "set_thread_affinity"]


def set_thread_affinity(core_range: list[int] | None = None) -> None:
    return None


def reset_thread_affinity() -> None:
    return None
