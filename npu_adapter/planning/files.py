"""Keeps a planned script from changing any file of the user's.

What Python writes goes to a copy of its path under the scratch folder, where the script finds it
again. Native code and child processes go past Python, so the kernel denies them instead.
"""

from __future__ import annotations

import builtins
import ctypes
import functools
import io
import os
import shutil
import struct
import tempfile
import threading
from collections.abc import Callable
from typing import Any

from npu_adapter.cache_folder import cache_folder

Original = Callable[..., Any]

_READERS = ("stat", "lstat", "listdir", "scandir", "access", "chdir", "readlink")
_CHANGERS = ("remove", "unlink", "rmdir", "truncate", "chmod", "chown", "utime")
_WRITE_FLAGS = os.O_WRONLY | os.O_RDWR | os.O_CREAT | os.O_TRUNC

# Landlock's calls have these numbers on every architecture.
_CREATE_RULESET, _ADD_RULE, _RESTRICT_SELF = 444, 445, 446
_NO_NEW_PRIVILEGES = 38
# By its version: write, remove and make; then move between folders; then truncate.
_WRITE_RIGHTS = {1: 0x1FF2, 2: 0x3FF2, 3: 0x7FF2}


def protect(scratch: str) -> None:
    """Call it while the process has one thread. There is no way back."""
    tempfile.tempdir = os.environ["TMPDIR"] = tempfile.mkdtemp(dir=scratch)
    own = [os.path.realpath(folder) for folder in (scratch, cache_folder("")) if folder]
    # /dev/shm holds the semaphores and tensors of data loaders.
    _deny_writes_outside([*own, "/dev"])
    _Shadow(os.path.join(own[0], "files"), own).install()


def _deny_writes_outside(folders: list[str]) -> None:
    libc = ctypes.CDLL(None)
    version = libc.syscall(_CREATE_RULESET, None, ctypes.c_size_t(0), 1)
    if version < 1:
        return
    rights = _WRITE_RIGHTS[min(version, 3)]
    rules = libc.syscall(_CREATE_RULESET, struct.pack("=Q", rights), ctypes.c_size_t(8), 0)
    for folder in folders:
        handle = os.open(folder, os.O_PATH)
        libc.syscall(_ADD_RULE, rules, 1, struct.pack("=Qi", rights, handle), 0)
        os.close(handle)
    libc.prctl(_NO_NEW_PRIVILEGES, *map(ctypes.c_ulong, (1, 0, 0, 0)))
    if libc.syscall(_RESTRICT_SELF, rules, 0):
        raise OSError("the kernel has Landlock, but did not apply it")
    os.close(rules)


class _Shadow:
    def __init__(self, root: str, own: list[str]) -> None:
        self._root = root
        self._own = (*(f"{folder}/" for folder in own), "/proc/")
        self._thread = threading.local()

    def install(self) -> None:
        logic: dict[str, Original] = {
            **dict.fromkeys(_READERS, self._read),
            **dict.fromkeys(_CHANGERS, self._change),
            **dict.fromkeys(("rename", "replace"), self._move),
            **dict.fromkeys(("link", "symlink"), self._link),
            "mkdir": self._mkdir,
            "open": self._open_descriptor,
        }
        for name, function in logic.items():
            setattr(os, name, self._wrapped(getattr(os, name), function))
        vars(builtins)["open"] = vars(io)["open"] = self._wrapped(open, self._open)

    def _wrapped(self, original: Original, logic: Original) -> Original:
        # Not a function, which a class that holds it as an attribute would bind.
        def call(*args: Any, **kwargs: Any) -> Any:
            if getattr(self._thread, "is_inside", False):
                return original(*args, **kwargs)
            self._thread.is_inside = True
            try:
                return logic(original, *args, **kwargs)
            finally:
                self._thread.is_inside = False

        return functools.update_wrapper(functools.partial(call), original)

    def _copy_of(self, path: Any, dir_fd: int | None = None) -> str | None:
        """None for what may be written: a descriptor, a device, or a file of the plan's own."""
        if path is None or isinstance(path, int):
            return None
        folder = "" if dir_fd is None else f"/proc/self/fd/{dir_fd}"
        real = os.path.realpath(os.path.join(folder, os.fsdecode(path)))
        is_device = real.startswith("/dev/") and not real.startswith("/dev/shm/")
        return None if is_device or f"{real}/".startswith(self._own) else self._root + real

    def _real(self, copy: str) -> str:
        return copy.removeprefix(self._root)

    def _to_read(self, path: Any, dir_fd: int | None = None) -> Any:
        copy = self._copy_of(path, dir_fd)
        if copy and os.path.lexists(copy) and not os.path.isdir(self._real(copy)):
            return copy
        return path

    def _to_write(self, path: Any, dir_fd: int | None = None, keeps_content: bool = False) -> Any:
        if (copy := self._copy_of(path, dir_fd)) is None:
            return path
        os.makedirs(os.path.dirname(copy), exist_ok=True)
        if keeps_content and os.path.isfile(self._real(copy)) and not os.path.lexists(copy):
            shutil.copyfile(self._real(copy), copy)
        return copy

    def _read(self, original: Original, path: Any = None, *args: Any, **kwargs: Any) -> Any:
        return original(self._to_read(path, kwargs.get("dir_fd")), *args, **kwargs)

    def _open(self, original: Original, file: Any, mode: str = "r", *args: Any, **kw: Any) -> Any:
        if kw.get("opener"):  # It gets the name, and calls os.open.
            self._thread.is_inside = False
            return original(file, mode, *args, **kw)
        if set(mode) & set("wax+"):
            return original(self._to_write(file, None, "r" in mode), mode, *args, **kw)
        return original(self._to_read(file), mode, *args, **kw)

    def _open_descriptor(
        self, original: Original, path: Any, flags: int, *args: Any, **kwargs: Any
    ) -> Any:
        if flags & _WRITE_FLAGS:
            keeps_content = bool(flags & os.O_RDWR and not flags & os.O_TRUNC)
            path = self._to_write(path, kwargs.get("dir_fd"), keeps_content)
        else:
            path = self._to_read(path, kwargs.get("dir_fd"))
        return original(path, flags, *args, **kwargs)

    def _mkdir(self, original: Original, path: Any, *args: Any, **kwargs: Any) -> None:
        copy = self._copy_of(path, kwargs.get("dir_fd"))
        is_there = copy and os.path.isdir(self._real(copy))
        original(path if is_there else self._to_write(path, kwargs.get("dir_fd")), *args, **kwargs)

    def _change(self, original: Original, path: Any, *args: Any, **kwargs: Any) -> None:
        if (copy := self._copy_of(path, kwargs.get("dir_fd"))) is None:
            original(path, *args, **kwargs)
        elif os.path.lexists(copy) and not os.path.isdir(self._real(copy)):
            original(copy, *args, **kwargs)

    def _move(self, original: Original, src: Any, dst: Any, **folders: Any) -> None:
        source = self._copy_of(src, folders.get("src_dir_fd")) or src
        if os.path.lexists(source):
            original(source, self._to_write(dst, folders.get("dst_dir_fd")), **folders)

    def _link(self, original: Original, src: Any, dst: Any, *args: Any, **kwargs: Any) -> None:
        """No other link is made, since a write could go through it to the user's file."""
        if not self._copy_of(src) and not self._copy_of(dst):
            original(src, dst, *args, **kwargs)
