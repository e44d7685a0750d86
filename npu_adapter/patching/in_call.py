"""What logic does around a call of the original: read its arguments, or swap a value."""

from __future__ import annotations

import contextlib
import functools
import inspect
from collections.abc import Callable, Iterator, MutableMapping
from contextvars import ContextVar
from typing import Any

#: What logic is given first: the function that it wraps.
Original = Callable[..., Any]

_ABSENT: Any = object()

signature_of = functools.cache(inspect.signature)


def bind(function: Callable[..., Any], args: Any, kwargs: Any) -> inspect.BoundArguments:
    """Every argument of a call by its name, defaults included."""
    call = signature_of(function).bind(*args, **kwargs)
    call.apply_defaults()
    return call


@contextlib.contextmanager
def swapped(owner: Any, **values: Any) -> Iterator[None]:
    """Give an object or a module other attributes, or a dictionary other items, for a while."""
    store = owner if isinstance(owner, MutableMapping) else vars(owner)
    before = {name: store.get(name, _ABSENT) for name in values}
    store.update(values)
    try:
        yield
    finally:
        for name, value in before.items():
            if value is _ABSENT:
                store.pop(name, None)
            else:
                store[name] = value


@contextlib.contextmanager
def holding(variable: ContextVar[Any], value: Any) -> Iterator[None]:
    token = variable.set(value)
    try:
        yield
    finally:
        variable.reset(token)


class Overlay:
    """An object as one reader sees it: with some attributes replaced. The object is left alone."""

    def __init__(self, base: Any, /, **replaced: Any) -> None:
        vars(self).update(replaced, _base=base)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._base, name)
