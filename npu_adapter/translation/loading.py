"""Turns a module's source into translated code, through the cache."""

from __future__ import annotations

import ast
from types import CodeType
from typing import Any

from npu_adapter.errors import UnsupportedError
from npu_adapter.translation import cache, exemptions

_IMPORTS = exemptions.NVIDIA_PACKAGES | exemptions.UNDECLARED_PACKAGES
_CLUES = (
    b"cuda",
    b"triton",
    b".compile",
    *(name.encode() for name in sorted(_IMPORTS | exemptions.TRITON_MODULES)),
)


def load_translated(loader: Any, module: str, path: str) -> CodeType | None:
    """Return the module's translated code, or None if its own loader may run it as it is."""
    if not path.endswith(".py") or not hasattr(loader, "get_data"):
        raise UnsupportedError(
            f"Cannot translate {module}: its source is not available at {path}. Install the "
            "package with its .py files."
        )
    source: bytes = loader.get_data(path)
    if not any(clue in source for clue in _CLUES):
        return None
    return translated_code(source, path, module)


def translated_code(source: bytes, path: str, module: str) -> CodeType:
    leave = exemptions.rules_left_in(module)

    def build() -> CodeType:
        from npu_adapter.translation.rewrite import translate

        tree = ast.parse(source, path)
        translate(tree, leave)
        return compile(tree, path, "exec", dont_inherit=True)

    return cache.cached_code(path, repr(leave).encode() + source, build)
