"""Finds the patches that ship with the adapter. Imports neither Megatron nor torch."""

from __future__ import annotations

import importlib
import pkgutil

from npu_adapter.patching.patch import Patch


def built_in_patches() -> list[Patch]:
    package = importlib.import_module("npu_adapter.patches")
    patches = []
    for name in sorted(module.name for module in pkgutil.iter_modules(package.__path__)):
        patch: Patch = importlib.import_module(f"{package.__name__}.{name}").PATCH
        if patch.name != name:
            raise ValueError(f"patches/{name}.py defines {patch.name}. Name it after its file.")
        patches.append(patch)
    return patches
