"""The cache of translated bytecode.

It lies apart from ``__pycache__``, where a run without the adapter would load it. An entry is
named after the source's path and starts with a digest of everything that went into it, and of
the bytecode itself: a stale or damaged entry fails that one comparison and is rebuilt.
"""

from __future__ import annotations

import contextlib
import functools
import hashlib
import marshal
import os
import sys
from collections.abc import Callable
from importlib.util import MAGIC_NUMBER
from pathlib import Path
from types import CodeType

from npu_adapter.cache_folder import cache_folder

_DIGEST_SIZE = hashlib.sha256().digest_size
_TRANSLATOR = ("rewrite.py", "strings.py", "exemptions.py", "stand_in_imports.py")


def cached_code(path: str, source: bytes, build: Callable[[], CodeType]) -> CodeType:
    folder = _folder()
    if folder is None:
        return build()
    name = hashlib.sha256(os.fsencode(path) + _translator()).hexdigest()[:32]
    with contextlib.suppress(OSError):
        stored = (folder / name).read_bytes()
        if stored[:_DIGEST_SIZE] == _digest(source, stored[_DIGEST_SIZE:]):
            return marshal.loads(stored[_DIGEST_SIZE:])
    code = build()
    bytecode = marshal.dumps(code)
    _write(folder / name, _digest(source, bytecode) + bytecode)
    return code


@functools.cache
def _folder() -> Path | None:
    return cache_folder("bytecode")


@functools.cache
def _translator() -> bytes:
    rewriter = b"".join(Path(__file__).with_name(name).read_bytes() for name in _TRANSLATOR)
    return hashlib.sha256(rewriter).digest() + MAGIC_NUMBER + bytes([sys.flags.optimize])


def _digest(source: bytes, bytecode: bytes) -> bytes:
    return hashlib.sha256(_translator() + source + bytecode).digest()


def _write(entry: Path, content: bytes) -> None:
    """Replace the entry in one step, or not at all: the disk may be shared, full or read-only."""
    draft = entry.with_suffix(f".{os.urandom(8).hex()}")
    try:
        with open(os.open(draft, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600), "wb") as file:
            file.write(content)
        os.replace(draft, entry)
    except OSError:
        with contextlib.suppress(OSError):
            draft.unlink()
