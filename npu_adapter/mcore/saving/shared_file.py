"""Memory that a rank shares with its checkpoint writer, forked or spawned."""

from __future__ import annotations

import ctypes
import os
import weakref
from multiprocessing.reduction import DupFd
from typing import Any

_MFD_CLOEXEC = 1


class SharedFile:
    """An anonymous file in RAM. It pickles as a handle, and vanishes with its last user.

    Torch's own shared tensors take a descriptor each, and room in /dev/shm, which a container
    caps at 64 MB unless told otherwise.
    """

    def __init__(self, descriptor: int | None = None) -> None:
        self.descriptor = _create() if descriptor is None else descriptor
        weakref.finalize(self, os.close, self.descriptor)

    def __reduce__(self) -> tuple[Any, ...]:
        return _attach, (DupFd(self.descriptor),)


def _attach(handle: Any) -> SharedFile:
    return SharedFile(handle.detach())


def _create() -> int:
    # Not os.memfd_create, which conda's builds of Python leave out.
    libc = ctypes.CDLL(None, use_errno=True)
    descriptor: int = libc.memfd_create(b"checkpoint", _MFD_CLOEXEC)
    if descriptor < 0:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    return descriptor
