"""Caches of tensors on the device. A framework that lends the card to a rollout empties them."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any, TypeVar

T = TypeVar("T")

_caches: list[Any] = []


def device_cache(
    maxsize: int | None,
) -> Callable[[Callable[..., T]], Callable[..., T]]:
    """As ``functools.lru_cache``, for a function whose results hold device memory."""

    def decorate(function: Callable[..., T]) -> Callable[..., T]:
        cached = functools.lru_cache(maxsize)(function)
        _caches.append(cached)
        return cached

    return decorate


def empty_device_caches() -> None:
    for cache in _caches:
        cache.cache_clear()
