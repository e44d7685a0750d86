"""Finds the patches that ship with the adapter. Imports neither Megatron nor torch."""

from __future__ import annotations

import functools
import importlib
import pkgutil
from collections.abc import Mapping

from npu_adapter.patching.patch import Patch
from npu_adapter.settings import Settings, read_settings


@functools.cache
def patch_modules() -> dict[str, str]:
    """The module of each patch, ``npu_adapter.patches.KIND.NAME``, by the patch's name."""
    found = (module for kind in _inside("npu_adapter.patches") for module in _inside(kind))
    return dict(sorted((module.rpartition(".")[2], module) for module in found))


def built_in_patches() -> list[Patch]:
    patches = []
    for name, module in patch_modules().items():
        patch: Patch = importlib.import_module(module).PATCH
        if patch.name != name:
            raise ValueError(f"{module} defines {patch.name}. Name it after its module.")
        patches.append(patch)
    return patches


def settings_in(environ: Mapping[str, str]) -> Settings:
    return read_settings(environ, list(patch_modules()))


def _inside(package: str) -> list[str]:
    folders = importlib.import_module(package).__path__
    return [module.name for module in pkgutil.iter_modules(folders, f"{package}.")]
