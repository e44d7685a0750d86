"""Lets translated code take a package that is installed, but cannot load, for an absent one.

Megatron expects a ModuleNotFoundError. Without NVIDIA's libraries, its packages raise OSError or
RuntimeError instead, or import in part and fail much later.
"""

from __future__ import annotations

import functools
import importlib
import importlib.util
import sys
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any, NoReturn

from npu_adapter.errors import AdapterError
from npu_adapter.log import warn_once
from npu_adapter.translation.exemptions import DEVICE_PROBING_PACKAGES

# These import without their compiled half, which is the part that Megatron needs.
_COMPILED_HALF = {"transformer_engine": "transformer_engine.pytorch", "apex": "amp_C"}


def is_usable(package: str) -> bool:
    """Tell whether Megatron gets this package when it imports it."""
    return _is_installed(package) and (package in DEVICE_PROBING_PACKAGES or _loads(package))


def require(module: str) -> str:
    """Run just before `module` is imported: return its name, or raise as if it were absent."""
    package = module.partition(".")[0]
    if not is_usable(package):
        raise ModuleNotFoundError(f"No module named {package!r} that loads", name=package)
    try:
        importlib.import_module(module)
    except (ModuleNotFoundError, AdapterError):
        raise
    except Exception as error:
        _warn(module, error)
        raise ModuleNotFoundError(f"{module} does not load: {error}", name=module) from error
    return module


def has_module(roots: Iterable[str] | None, module: str) -> bool:
    """Look for a module's file in the folders of its top package, without importing it."""
    paths = (Path(root, *module.split(".")[1:]) for root in roots or ())
    return any(path.is_dir() or path.with_suffix(".py").is_file() for path in paths)


def import_when_called(path: str) -> Callable[..., Any]:
    """Stand in for the function at `path`. Only its module's file is looked for now."""
    module, _, name = path.rpartition(".")
    package = module.partition(".")[0]
    spec = importlib.util.find_spec(package) if _is_installed(package) else None
    if not has_module(spec.submodule_search_locations if spec else None, module):
        raise ModuleNotFoundError(f"No module named {module!r}", name=module)

    def call(*args: Any, **kwargs: Any) -> Any:
        return getattr(importlib.import_module(module), name)(*args, **kwargs)

    return call


def import_or_defer(package: str) -> Any:
    """Import an undeclared dependency. If it is absent, fail only when it is used."""
    return importlib.import_module(package) if _is_installed(package) else _Absent(package)


class _Absent:
    def __init__(self, package: str) -> None:
        self._package = package

    def __getattr__(self, name: str) -> NoReturn:
        if name.startswith("_"):
            raise AttributeError(name)
        raise AdapterError(f"Megatron needs {self._package} here: pip install {self._package}.")


def _is_installed(package: str) -> bool:
    if package in sys.modules:
        return sys.modules[package] is not None
    return importlib.util.find_spec(package) is not None


@functools.cache
def _loads(package: str) -> bool:
    try:
        importlib.import_module(package)
        importlib.import_module(_COMPILED_HALF.get(package, package))
    except AdapterError:
        raise
    except Exception as error:
        _warn(package, error)
        return False
    return True


def _warn(module: str, error: Exception) -> None:
    warn_once(
        f"{module} is installed but does not load ({type(error).__name__}: {error}), so Megatron "
        "runs without it. npu_adapter does not need it."
    )
