"""How a patch names its logic without importing it, and torch with it.

Every path is a literal ``"module:name"``, which a search finds and a test resolves.
"""

from __future__ import annotations

import functools
import operator
import pkgutil
from collections.abc import Callable
from contextlib import AbstractContextManager
from types import SimpleNamespace
from typing import Any, NamedTuple

Wrap = Callable[[Any], Any]

# These import Megatron or a framework, which is only half imported while a patch is applied.
_IMPORTED_AT_FIRST_CALL = ("npu_adapter.mcore.", "npu_adapter.patches.")


def around(path: str, *given: Any, only_if: str | None = None) -> Wrap:
    """Wrap a function. Each call becomes ``logic(original, *given, *args, **kwargs)``.

    `only_if` names an attribute of a method's object, such as ``"config.tp_comm_overlap"``. It is
    read at each call, and while it is false or absent the logic is passed by.
    """
    is_wanted = only_if and operator.attrgetter(only_if)

    def wrap(original: Any) -> Any:
        logic = None if path.startswith(_IMPORTED_AT_FIRST_CALL) else pkgutil.resolve_name(path)

        @functools.wraps(original)
        def wrapper(*args: Any, **kwargs: Any) -> Any:
            nonlocal logic
            try:
                is_passed_by = is_wanted and not is_wanted(args[0])
            except AttributeError:  # A config lacks a flag that it was not given.
                is_passed_by = True
            if is_passed_by:
                return original(*args, **kwargs)
            if logic is None:
                logic = pkgutil.resolve_name(path)
            return logic(original, *given, *args, **kwargs)

        return wrapper

    return wrap


def instead(path: str) -> Wrap:
    """Replace the target with the object at `path`."""
    return lambda original: pkgutil.resolve_name(path)


def deferred(path: str) -> Wrap:
    """Replace the target with ``build(original)``: for a class, a value or a very hot function."""
    return lambda original: pkgutil.resolve_name(path)(original)


def provides(**functions: str) -> Wrap:
    """Stand in for an absent NVIDIA module, under the name by which one module knows it."""
    return lambda original: SimpleNamespace(
        **{name: pkgutil.resolve_name(path) for name, path in functions.items()}
    )


class Effect(NamedTuple):
    """In place of a replacement: the attribute stays, and this is entered while the patch is on."""

    context: Callable[[], AbstractContextManager[Any]]


def while_on(path: str) -> Wrap:
    """Leave the target as it is, and change what it does by the context manager at `path`."""
    return lambda original: Effect(pkgutil.resolve_name(path))


def constant(value: Any) -> Wrap:
    return lambda original: value


def returning(value: Any) -> Wrap:
    """Replace a function with one that only returns `value`."""
    return lambda original: lambda *args, **kwargs: value
