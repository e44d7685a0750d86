"""Makes each `Flag` a keyword of ``TransformerConfig`` and of its subclasses.

A flag is a dataclass field only of the configs that were given it. The classes keep stock
Megatron's fields, from which it builds its parser and frameworks write files that it must read.
"""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import sys
from collections.abc import Callable, Iterator
from typing import Any

from npu_adapter.mcore.options.declared import all_flags

_FIELDS = "__dataclass_fields__"


def flag_names() -> list[str]:
    return [flag.name for flag in all_flags() if flag.on_config]


@contextlib.contextmanager
def on_configs() -> Iterator[None]:
    """Nothing is undone, as Python cannot take a ``__new__`` away. With no flag on, it is idle."""
    base = sys.modules["megatron.core.transformer.transformer_config"].TransformerConfig

    # A subclass gets its fields and its __init__ after every hook of its creation has run.
    @functools.wraps(base.__init__, assigned=())
    def new(cls: type, *args: Any, **kwargs: Any) -> Any:
        for kind in cls.__mro__:
            if issubclass(kind, base) and isinstance(vars(kind).get(_FIELDS), dict):
                _adapt(kind)
        return object.__new__(cls)

    base.__new__ = staticmethod(new)
    yield


def _adapt(kind: Any) -> None:
    setattr(kind, _FIELDS, _Fields(vars(kind)[_FIELDS]))
    kind.__init__ = _taking_flags(kind.__init__)


def _taking_flags(original: Callable[..., None]) -> Callable[..., None]:
    @functools.wraps(original)
    def init(self: Any, *args: Any, **kwargs: Any) -> None:
        ours = (name for name in flag_names() if name not in getattr(type(self), _FIELDS))
        vars(self).update({name: kwargs.pop(name) for name in ours if name in kwargs})
        original(self, *args, **kwargs)

    return init


class _Fields:
    """``dataclasses.replace``, ``asdict`` and ``fields`` ask the instance for its fields."""

    def __init__(self, stock: dict[str, Any]) -> None:
        self._stock = stock

    def __get__(self, config: Any, kind: type | None = None) -> dict[str, Any]:
        if config is None:
            return self._stock
        given = (name for name in flag_names() if name in vars(config) and name not in self._stock)
        return {**self._stock, **{name: _field(name) for name in given}}


@functools.cache
def _field(name: str) -> dataclasses.Field[Any]:
    return dataclasses.fields(dataclasses.make_dataclass("Flag", [(name, Any, None)]))[0]
