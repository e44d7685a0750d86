"""Compiles the emulator's C++ once per user, torch build and Python, and loads it."""

from __future__ import annotations

import contextlib
import fcntl
import hashlib
import importlib.util
import os
import shlex
import shutil
import subprocess
import sys
import sysconfig
import tempfile
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from types import ModuleType

from npu_adapter.cache_folder import cache_folder
from npu_adapter.errors import AdapterError

_DIGEST_BYTES = hashlib.sha256().digest_size


class BuildError(AdapterError):
    """The emulator's C++ could not be compiled."""


@dataclass(frozen=True)
class Extension:
    """A Python extension made from ``sources/module.cpp`` and the headers beside it."""

    name: str
    sources: Path
    flags: Sequence[str]
    built_against: str

    def key(self) -> str:
        parts = [self.built_against, sysconfig.get_config_var("SOABI"), *self.flags]
        digest = hashlib.sha256(repr(parts).encode())
        for path in sorted([*self.sources.glob("*.cpp"), *self.sources.glob("*.h")]):
            digest.update(repr((path.name, path.read_bytes())).encode())
        return digest.hexdigest()[:24]


def load(extension: Extension, search_flags: Sequence[str] = ()) -> ModuleType:
    """Import the extension, compiling it unless the cache holds an intact copy.

    ``search_flags`` say where headers and libraries lie. They are not part of the key, so
    environments that hold the same torch share one build.
    """
    file_name = f"{extension.name}-{extension.key()}.so"
    folder = cache_folder("emulator")
    if folder is not None:
        library = folder / file_name
        if _intact(library):
            return _import(extension.name, library)
        if os.access(folder, os.W_OK):
            with _locked(library.with_suffix(".lock")):
                if not _intact(library):
                    _compile(extension, search_flags, library)
            return _import(extension.name, library)
    with tempfile.TemporaryDirectory(prefix="npu_adapter-") as private:
        library = Path(private, file_name)
        _compile(extension, search_flags, library)
        return _import(extension.name, library)


def _intact(library: Path) -> bool:
    """Loading a damaged library can crash the process, so each ends with its own checksum."""
    try:
        content = library.read_bytes()
    except OSError:
        return False
    return hashlib.sha256(content[:-_DIGEST_BYTES]).digest() == content[-_DIGEST_BYTES:]


@contextlib.contextmanager
def _locked(path: Path) -> Iterator[None]:
    with contextlib.ExitStack() as stack:
        # Where the file system has no locks, every rank compiles; the rename keeps that safe.
        with contextlib.suppress(OSError):
            fcntl.flock(stack.enter_context(path.open("a")), fcntl.LOCK_EX)
        yield


def _compile(extension: Extension, search_flags: Sequence[str], library: Path) -> None:
    command = [*compiler(), "-shared", "-fPIC", f"-I{_python_headers()}", *search_flags]
    print(f"[npu_adapter] compiling the emulator into {library.parent}", file=sys.stderr)
    with tempfile.TemporaryDirectory(dir=library.parent) as scratch:
        output = Path(scratch, library.name)
        command += [str(extension.sources / "module.cpp"), *extension.flags, "-o", str(output)]
        result = subprocess.run(command, capture_output=True, text=True, errors="replace")
        if result.returncode != 0:
            raise BuildError(
                "the emulator did not compile. It needs a C++20 compiler (g++ 10 or later; set "
                f"CXX to choose one) and torch 2.10 or later.\n{shlex.join(command)}\n"
                f"{result.stderr[-6000:]}"
            )
        content = output.read_bytes()
        output.write_bytes(content + hashlib.sha256(content).digest())
        output.chmod(0o700)
        output.replace(library)


def compiler() -> list[str]:
    command = shlex.split(os.environ.get("CXX", "")) or ["c++"]
    if shutil.which(command[0]) is None:
        raise BuildError(
            f"the emulator has to be compiled once, but the C++ compiler {command[0]!r} was not "
            "found. Install one (apt install g++) or name yours in CXX. Real NPUs need none."
        )
    return command


def _python_headers() -> Path:
    folder = Path(sysconfig.get_path("include"))
    if not (folder / "Python.h").is_file():
        raise BuildError(
            f"the emulator has to be compiled once, but {folder} holds no Python.h. "
            "Install Python's headers (apt install python3-dev)."
        )
    return folder


def _import(name: str, library: Path) -> ModuleType:
    spec = importlib.util.spec_from_file_location(name, library)
    assert spec is not None and spec.loader is not None
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module
