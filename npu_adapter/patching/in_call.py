"""What logic does around a call of the original: read its arguments, or swap a value."""

from __future__ import annotations

import contextlib
import functools
import inspect
from collections.abc import Callable, Iterator, MutableMapping
from contextvars import ContextVar
from typing import Any, NamedTuple

#: What logic is given first: the function that it wraps.
Original = Callable[..., Any]

_ABSENT: Any = object()

signature_of = functools.cache(inspect.signature)


class _Form(NamedTuple):
    """How a function takes so many positional arguments and these keywords.

    Attributes:
        defaults: Every parameter, in order. The value of one that is given has no meaning.
        positional: Those that can be passed by position, without ``*args``.
        rest: The name of ``*args``.
        keyword_only: Without ``**kwargs``.
        options: The name of ``**kwargs``.
        unnamed: The keywords that go there.
    """

    defaults: dict[str, Any]
    positional: tuple[str, ...]
    rest: str | None
    keyword_only: tuple[str, ...]
    options: str | None
    unnamed: tuple[str, ...]


class Call:
    """`args` and `kwargs` follow what is changed in `arguments`."""

    __slots__ = ("_form", "arguments")
    _form: _Form
    arguments: dict[str, Any]

    @property
    def args(self) -> tuple[Any, ...]:
        form, given = self._form, self.arguments
        return *map(given.__getitem__, form.positional), *(given[form.rest] if form.rest else ())

    @property
    def kwargs(self) -> dict[str, Any]:
        form, given = self._form, self.arguments
        named = dict(zip(form.keyword_only, map(given.__getitem__, form.keyword_only), strict=True))
        return named | given[form.options] if form.options else named


def bind(function: Callable[..., Any], args: Any, kwargs: Any) -> Call:
    """Every argument of a call by its name, defaults included."""
    call = Call()
    form = call._form = _form_of(function, len(args), *kwargs)
    given = call.arguments = form.defaults.copy()
    if form.options:
        kwargs = dict(kwargs)
        given[form.options] = dict(zip(form.unnamed, map(kwargs.pop, form.unnamed), strict=True))
    if form.rest:
        given[form.rest] = tuple(args[len(form.positional) :])
    given.update(zip(form.positional, args, strict=False))
    given.update(kwargs)
    return call


@functools.cache
def _form_of(function: Callable[..., Any], count: int, *keywords: str) -> _Form:
    """`inspect` takes dozens of calls to bind, so it sees each form of a call only once."""
    signature = signature_of(function)
    example = signature.bind(*[None] * count, **dict.fromkeys(keywords))
    example.apply_defaults()

    def named(*kinds: Any) -> tuple[str, ...]:
        return tuple(name for name, each in signature.parameters.items() if each.kind in kinds)

    kind = inspect.Parameter
    rest, options = (next(iter(named(k)), None) for k in (kind.VAR_POSITIONAL, kind.VAR_KEYWORD))
    return _Form(
        dict(example.arguments),
        named(kind.POSITIONAL_ONLY, kind.POSITIONAL_OR_KEYWORD),
        rest,
        named(kind.KEYWORD_ONLY),
        options,
        tuple(example.arguments[options]) if options else (),
    )


def passed(function: Callable[..., Any], args: Any, kwargs: Any) -> dict[str, Any]:
    """The arguments that a call names or passes by position, without defaults. It checks none."""
    return dict(zip(_positional(function), args, strict=False), **kwargs)


@functools.cache
def _positional(function: Callable[..., Any]) -> tuple[str, ...]:
    parameters = signature_of(function).parameters.values()
    return tuple(each.name for each in parameters if each.kind < each.VAR_POSITIONAL)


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
