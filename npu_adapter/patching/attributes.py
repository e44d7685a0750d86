"""Replaces attributes so that they can be put back exactly."""

from __future__ import annotations

import importlib
import inspect
from collections.abc import Sequence
from contextlib import ExitStack
from typing import Any

from npu_adapter.errors import ConflictError
from npu_adapter.patching.patch import Hook, Target
from npu_adapter.patching.wrap import Effect

_ABSENT: Any = object()


class MisfitError(Exception):
    """A target is not what its patch was written for. The registry adds the context."""


class _Slot:
    """One attribute: its original, and the replacements stacked on it."""

    def __init__(self, owner: Any, name: str) -> None:
        self.owner, self.name = owner, name
        self.layers: list[tuple[str, Target]] = []
        # Kept so that undoing and applying again gives the very same objects.
        self._built: dict[tuple[Target, int], tuple[Any, Any]] = {}
        self._effects = ExitStack()
        self.take_original()

    def take_original(self) -> None:
        self.inherited = self.name not in vars(self.owner)
        self.original = self.installed = self.current()

    def current(self) -> Any:
        # Not getattr: it would bind descriptors, and follow a module that only forwards reads.
        owners = self.owner.__mro__ if isinstance(self.owner, type) else [self.owner]
        return next((vars(o)[self.name] for o in owners if self.name in vars(o)), _ABSENT)

    def is_intact(self) -> bool:
        return self.current() is self.installed

    def install(self, layers: list[tuple[str, Target]]) -> None:
        value = self.original
        self._effects.close()
        for target in dict.fromkeys(target for _, target in layers):
            key = target, id(value)
            if key not in self._built:
                self._built[key] = value, _replacement(target, value)
            if isinstance(built := self._built[key][1], Effect):
                self._effects.enter_context(built.context())
            else:
                value = built
        if layers or not self.inherited:
            setattr(self.owner, self.name, value)
        else:
            delattr(self.owner, self.name)
        self.layers, self.installed = layers, value


class Attributes:
    """The one store of originals."""

    def __init__(self) -> None:
        self._slots: dict[tuple[int, str], _Slot] = {}
        #: Patch names, from the innermost wrapper to the outermost.
        self.order: list[str] = []

    def replace(self, patch: str, target: Target, module: Any) -> None:
        owner, name = _locate(module, target.attribute)
        slot = self._slots.setdefault((id(owner), name), _Slot(owner, name))
        if (patch, target) in slot.layers and slot.is_intact():
            return
        if not slot.is_intact() or not slot.layers:
            # Reloaded, or wrapped by someone else since: what is there now is the base.
            slot.take_original()
            slot.layers = []
        for other, claim in slot.layers:
            if not (claim.shared and target.shared):
                raise conflict(other, patch, target)
        if slot.original is _ABSENT and not target.create:
            raise MisfitError("it does not exist")
        if slot.original is not _ABSENT and target.parameters is not None:
            _check_parameters(_unwrap(slot.original), target.parameters)
        slot.install(sorted([*slot.layers, (patch, target)], key=self._depth))

    def _depth(self, layer: tuple[str, Target]) -> int:
        patch, target = layer
        return -1 if isinstance(target, Hook) else self.order.index(patch)

    def _slots_of(self, patch: str) -> list[_Slot]:
        return [s for s in self._slots.values() if any(name == patch for name, _ in s.layers)]

    def check_intact(self, patch: str) -> None:
        for slot in self._slots_of(patch):
            if not slot.is_intact():
                raise ConflictError(
                    f"Cannot undo {patch}: other code has replaced {slot.layers[-1][1].path} "
                    "since, and would be undone with it. Restore that first."
                )

    def restore(self, patch: str) -> None:
        self.check_intact(patch)
        for slot in self._slots_of(patch):
            slot.install([layer for layer in slot.layers if layer[0] != patch])

    def original(self, target: Target) -> Any:
        owner, name = _locate(importlib.import_module(target.module), target.attribute)
        slot = self._slots.get((id(owner), name))
        value = slot.original if slot and slot.layers else _Slot(owner, name).original
        if value is _ABSENT:
            raise MisfitError("it does not exist")
        return _unwrap(value)


def conflict(first: str, second: str, target: Target) -> ConflictError:
    first, second = sorted((first, second))
    return ConflictError(
        f"The patches {first} and {second} both claim {target.path}. Turn one off, for example "
        f"with NPU_ADAPTER_DISABLE={first}."
    )


def _locate(module: Any, attribute: str) -> tuple[Any, str]:
    *parents, name = attribute.split(".")
    owner = module
    for parent in parents:
        owner = getattr(owner, parent, _ABSENT)
        if owner is _ABSENT:
            raise MisfitError(f"{parent} does not exist")
    return owner, name


def _unwrap(value: Any) -> Any:
    return value.__func__ if isinstance(value, staticmethod | classmethod) else value


def _replacement(target: Target, value: Any) -> Any:
    replacement = target.wrap(None if value is _ABSENT else _unwrap(value))
    if isinstance(value, staticmethod | classmethod):
        return type(value)(_unwrap(replacement))
    return replacement


def _check_parameters(function: Any, expected: Sequence[Any]) -> None:
    try:
        found = list(inspect.signature(function).parameters)
    except (TypeError, ValueError):
        raise MisfitError("it is not a function with a readable signature") from None
    names = [name for name in expected if name is not ...]
    if (found[: len(names)] if ... in expected else found) != names:
        wanted = ", ".join("..." if name is ... else name for name in expected)
        raise MisfitError(f"it takes ({', '.join(found)}) where ({wanted}) was expected")
