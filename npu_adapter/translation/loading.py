"""Turns a module's source into translated code, through the cache."""

from __future__ import annotations

import ast
import contextlib
import sys
from collections.abc import Iterator, Mapping
from types import CodeType
from typing import Any

from npu_adapter.errors import UnsupportedError
from npu_adapter.translation import cache, exemptions, stand_in_imports

_IMPORTS = exemptions.NVIDIA_PACKAGES | exemptions.UNDECLARED_PACKAGES
_CLUES = (
    b"cuda",
    b"device",
    b"triton",
    b".compile",
    *(name.encode() for name in sorted(_IMPORTS | exemptions.TRITON_MODULES)),
)


def load_translated(
    loader: Any,
    module: str,
    path: str,
    stand_ins: Mapping[str, str] | None = None,
    devices: bool = True,
) -> CodeType | None:
    """Return the module's translated code, or None if its own loader may run it as it is.

    `stand_ins` has their providers by package. Without `devices`, only they are bound.
    """
    if not path.endswith(".py") or not hasattr(loader, "get_data"):
        raise UnsupportedError(
            f"Cannot translate {module}: its source is not available at {path}. Install the "
            "package with its .py files."
        )
    source: bytes = loader.get_data(path)
    stand_ins = stand_in_imports.needed_by(source, stand_ins or {})
    # A user's module may compare names that it got from elsewhere.
    has_clue = not module.startswith("megatron") or any(clue in source for clue in _CLUES)
    if not stand_ins and not (devices and has_clue):
        return None
    return translated_code(source, path, module, stand_ins, devices)


def translated_code(
    source: bytes,
    path: str,
    module: str,
    stand_ins: Mapping[str, str] | None = None,
    devices: bool = True,
) -> CodeType:
    package = module.partition(".")[0]
    leave, any_name = exemptions.rules_left_in(module), package != "megatron"
    defers = package in exemptions.DEFERRING_PACKAGES

    def build() -> CodeType:
        from npu_adapter.translation.rewrite import translate

        with _room_for_deep_trees():
            tree = ast.parse(source, path)
            if stand_ins:
                stand_in_imports.bind_stand_ins(tree, stand_ins)
            if devices:
                translate(tree, leave, any_name, defers)
            return compile(tree, path, "exec", dont_inherit=True)

    options = leave, any_name, defers, stand_ins or {}, devices
    return cache.cached_code(path, repr(options).encode() + source, build)


@contextlib.contextmanager
def _room_for_deep_trees() -> Iterator[None]:
    """Python compiles trees three times as deep as its limit, and a visit takes four frames."""
    limit = sys.getrecursionlimit()
    sys.setrecursionlimit(16 * limit)
    try:
        yield
    finally:
        sys.setrecursionlimit(limit)
