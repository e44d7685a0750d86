"""Lets a patch name its logic without importing it, and torch with it."""

from __future__ import annotations

import functools
import importlib
from collections.abc import Callable
from typing import Any


def around(name: str) -> Callable[[Any], Any]:
    """Wrap a target in this package's ``module.function``, which takes the original first."""

    def wrap(original: Any) -> Any:
        module, _, attribute = name.partition(".")
        function = getattr(importlib.import_module(f"{__package__}.{module}"), attribute)

        @functools.wraps(original)
        def wrapper(*args: Any, **kwargs: Any) -> Any:
            return function(original, *args, **kwargs)

        return wrapper

    return wrap
