"""Profiler ranges. As on a card, they record nothing unless a profiler asks for them."""

from __future__ import annotations

import itertools
from collections.abc import Callable
from typing import Any

import torch

__all__ = ["mstx"]

are_shown = False
_open: dict[int, Any] = {}
_ids = itertools.count(1)


class mstx:
    @staticmethod
    def mark(message: str, stream: Any = None, domain: str = "default") -> None:
        return None

    @staticmethod
    def range_push(*args: Any, **kwargs: Any) -> int | None:
        # The real one logs a call with the wrong arguments, and carries on.
        return -1 if args or "message" in kwargs else None

    @staticmethod
    def range_pop(domain: str = "default") -> int:
        return -1

    @staticmethod
    def range_start(message: str, stream: Any = None, domain: str = "default") -> int:
        if not are_shown:
            return 0
        range_id = next(_ids)
        _open[range_id] = torch.profiler.record_function(message).__enter__()
        return range_id

    @staticmethod
    def range_end(range_id: int, domain: str = "default") -> None:
        if range_id in _open:
            _open.pop(range_id).__exit__(None, None, None)

    @staticmethod
    def mstx_range(message: str, stream: Any = None, domain: str = "default") -> Callable:
        return lambda function: function
