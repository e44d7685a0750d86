"""Steps into the import of watched modules: translate, run, then patch."""

from __future__ import annotations

import contextlib
import os
import sys
from collections.abc import Sequence
from importlib.machinery import ExtensionFileLoader, ModuleSpec
from types import CodeType, ModuleType
from typing import Any

from npu_adapter.patching.registry import Registry
from npu_adapter.settings import DISABLE, NEVER_TRANSLATED
from npu_adapter.translation import questions


class Finder:
    """Lets the other finders locate a module, and wraps the loader that they choose."""

    def __init__(self, registry: Registry) -> None:
        self.npu_adapter_registry = registry
        self._searching: set[str] = set()
        self._folder, self._beside_script = "", set[str]()
        if (script := questions.main_script()) and registry.translates("megatron"):
            self._folder = os.path.dirname(os.path.realpath(script))
            with contextlib.suppress(OSError):
                names = {name.removesuffix(".py") for name in os.listdir(self._folder)}
                self._beside_script = names - {*NEVER_TRANSLATED}

    def find_spec(
        self, name: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        # Other hooks of this kind search the same way, and would call back here.
        is_watched = self.npu_adapter_registry.watches(name)
        is_beside = name.partition(".")[0] in self._beside_script
        if name in self._searching or not (is_watched or is_beside):
            return None
        self._searching.add(name)
        try:
            finders = [finder for finder in sys.meta_path if hasattr(finder, "find_spec")]
            spec = next(filter(None, (f.find_spec(name, path, target) for f in finders)), None)
        finally:
            self._searching.discard(name)
        if spec is not None and spec.loader is not None:
            asks = not is_watched and self._asks_about_cuda(spec)
            if is_watched or asks:
                spec.loader = _Loader(spec, self.npu_adapter_registry, asks)  # type: ignore[assignment]
        return spec

    def _asks_about_cuda(self, spec: ModuleSpec) -> bool:
        """A module beside the script is part of it, and would pick the CPU untranslated."""
        place = os.path.join(self._folder, spec.name.partition(".")[0])
        origin = os.path.realpath(spec.origin or "")
        is_there = origin == f"{place}.py" or origin.startswith(place + os.sep)
        return is_there and origin.endswith(".py") and bool(questions.tree_that_asks(origin))


class _Loader:
    def __init__(self, spec: ModuleSpec, registry: Registry, asks_about_cuda: bool) -> None:
        self._asks_about_cuda = asks_about_cuda
        self._inner: Any = spec.loader
        self._name, self._origin = spec.name, spec.origin or spec.name
        self._registry = registry

    def __getattr__(self, name: str) -> Any:
        return getattr(self.__dict__.get("_inner"), name)

    def get_code(self, name: str) -> CodeType | None:
        return self._translated_code() or self._inner.get_code(name)

    def exec_module(self, module: ModuleType) -> None:
        self._registry.before_module(self._name)
        if code := self._translated_code():
            exec(code, module.__dict__)
        else:
            self._run_untranslated(module)
        self._registry.after_module(module, self._name)

    def _run_untranslated(self, module: ModuleType) -> None:
        try:
            self._inner.exec_module(module)
        except ModuleNotFoundError as error:
            if error.name == "triton" and not self._registry.translates("megatron"):
                error.msg = f"Megatron cannot be imported. Remove {DISABLE}=megatron_source."
            raise

    def _translated_code(self) -> CodeType | None:
        devices = self._asks_about_cuda or self._registry.translates(self._name)
        stand_ins = self._registry.stand_ins(self._name, is_translated=devices)
        if isinstance(self._inner, ExtensionFileLoader) or not (devices or stand_ins):
            return None
        from npu_adapter.translation.loading import load_translated

        return load_translated(self._inner, self._name, self._origin, stand_ins, devices)


def install(registry: Registry) -> None:
    sys.meta_path.insert(0, Finder(registry))


def installed_registry() -> Registry | None:
    """Find the registry of an earlier import, even one whose modules were since discarded."""
    registries = (getattr(finder, "npu_adapter_registry", None) for finder in sys.meta_path)
    return next(filter(None, registries), None)
