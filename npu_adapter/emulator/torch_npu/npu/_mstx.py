"""Profiler ranges. As on a card with no profiler attached, they record nothing."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from npu_adapter.emulator.release import IS_2_10

__all__ = ["mstx"]


class mstx:
    @staticmethod
    def mark(message: str, stream: Any = None, domain: str = "default") -> None:
        return None

    if not IS_2_10:

        @staticmethod
        def range_push(*args: Any, **kwargs: Any) -> int | None:
            # The real one logs a call with the wrong arguments, and carries on.
            return -1 if args or "message" in kwargs else None

        @staticmethod
        def range_pop(domain: str = "default") -> int:
            return -1

    @staticmethod
    def range_start(message: str, stream: Any = None, domain: str = "default") -> int:
        return 0

    @staticmethod
    def range_end(range_id: int, domain: str = "default") -> None:
        return None

    @staticmethod
    def mstx_range(message: str, stream: Any = None, domain: str = "default") -> Callable:
        return lambda function: function
