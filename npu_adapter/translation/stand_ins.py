"""Private stand-ins for absent packages: how one is built, and what rewritten imports call.

A stand-in never enters ``sys.modules``. Rewritten code names it by its provider, the
``"module:function"`` that builds it.
"""

from __future__ import annotations

import functools
import importlib
import importlib.util
import pkgutil
import re
from collections.abc import Callable, Mapping
from importlib import metadata
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any, NoReturn

_WHY = "npu_adapter stands in for the package, without this part. Turn off the option that uses it."


class _Module(ModuleType):
    def __getattr__(self, name: str) -> NoReturn:
        raise AttributeError(f"{self.__name__}.{name} is not supported on an NPU: {_WHY}")


def module(name: str, /, **members: Any) -> ModuleType:
    """Build a stand-in. Members that are modules are its submodules."""
    built = _Module(name)
    vars(built).update(members, __spec__=ModuleSpec(name, None, is_package=True))
    return built


@functools.cache
def _package(provider: str) -> ModuleType:
    return pkgutil.resolve_name(provider)()


def import_module(provider: str, name: str) -> ModuleType:
    found: Any = _package(provider)
    for part in name.split(".")[1:]:
        found = getattr(found, part, None)
        if not isinstance(found, ModuleType):
            raise ModuleNotFoundError(f"{name} is not supported on an NPU: {_WHY}", name=name)
    return found


def import_package(provider: str, name: str) -> ModuleType:
    """``import a.b``, which binds ``a``."""
    import_module(provider, name)
    return _package(provider)


def import_from(provider: str, name: str, member: str) -> Any:
    try:
        return getattr(import_module(provider, name), member)
    except AttributeError as error:
        raise ImportError(str(error), name=name) from None


def seeing(function: Callable[..., Any], providers: Mapping[str, str]) -> Callable[..., Any]:
    """Return `function`, or if it is one of importlib's, a version that knows the stand-ins."""
    if function is importlib.import_module:
        answer: Callable[[str, str], Any] = import_module
    elif function is __import__:
        answer = import_package
    elif function is importlib.util.find_spec:
        answer = _find_spec
    elif function is metadata.version:
        answer = _version
    else:
        return function

    def call(*args: Any, **kwargs: Any) -> Any:
        name = args[0] if args else kwargs.get("name", kwargs.get("distribution_name"))
        package = str(name).partition(".")[0]
        if answer is _version:
            package = re.sub(r"[-_.]+", "_", str(name)).lower()
        if package not in providers:
            return function(*args, **kwargs)
        if answer is import_package and (kwargs.get("fromlist") or any(args[3:4])):
            return import_module(providers[package], str(name))
        return answer(providers[package], str(name))

    return call


def _find_spec(provider: str, name: str) -> ModuleSpec | None:
    try:
        return import_module(provider, name).__spec__
    except ModuleNotFoundError:
        return None


def _version(provider: str, distribution: str) -> str:
    try:
        return _package(provider).__version__
    except (AttributeError, ModuleNotFoundError):
        raise metadata.PackageNotFoundError(distribution) from None
