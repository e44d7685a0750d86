"""Lets a patch name its logic without importing it, and torch with it."""

from __future__ import annotations

import functools
import importlib
from collections.abc import Callable
from typing import Any


def _find(name: str) -> Any:
    module, _, attribute = name.partition(".")
    return getattr(importlib.import_module(f"{__package__}.{module}"), attribute)


def instead(name: str) -> Callable[[Any], Any]:
    """Replace a target with this package's ``module.function``."""
    return lambda original: _find(name)


def around(name: str) -> Callable[[Any], Any]:
    """Wrap a target in this package's ``module.function``, which takes the original first."""

    def wrap(original: Any) -> Any:
        function = _find(name)

        @functools.wraps(original)
        def wrapper(*args: Any, **kwargs: Any) -> Any:
            return function(original, *args, **kwargs)

        return wrapper

    return wrap
