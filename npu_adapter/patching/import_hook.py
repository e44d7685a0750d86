"""Steps into the import of watched modules: translate, run, then patch."""

from __future__ import annotations

import sys
from collections.abc import Sequence
from importlib.machinery import ExtensionFileLoader, ModuleSpec
from types import CodeType, ModuleType
from typing import Any

from npu_adapter.patching.registry import Registry


class Finder:
    """Lets the other finders locate a module, and wraps the loader that they choose."""

    def __init__(self, registry: Registry) -> None:
        self.npu_adapter_registry = registry
        self._searching: set[str] = set()

    def find_spec(
        self, name: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        # Other hooks of this kind search the same way, and would call back here.
        if name in self._searching or not self.npu_adapter_registry.watches(name):
            return None
        self._searching.add(name)
        try:
            finders = [finder for finder in sys.meta_path if hasattr(finder, "find_spec")]
            spec = next(filter(None, (f.find_spec(name, path, target) for f in finders)), None)
        finally:
            self._searching.discard(name)
        if spec is not None and spec.loader is not None:
            spec.loader = _Loader(spec, self.npu_adapter_registry)  # type: ignore[assignment]
        return spec


class _Loader:
    def __init__(self, spec: ModuleSpec, registry: Registry) -> None:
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
            self._inner.exec_module(module)
        self._registry.after_module(module, self._name)

    def _translated_code(self) -> CodeType | None:
        devices = self._registry.translates(self._name)
        stand_ins = self._registry.stand_ins(self._name)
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
