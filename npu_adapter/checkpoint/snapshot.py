"""Takes the snapshot that a save writes: one copy of each tensor, made by the training process."""

from __future__ import annotations

import contextlib
import ctypes
import mmap
import os
import weakref
from collections.abc import Callable, Iterable
from multiprocessing.reduction import DupFd
from typing import Any, NamedTuple, NoReturn

import torch

from npu_adapter.errors import CheckpointError

# Megatron's WriteBucket: path, storage key, and lists of (item, bytes) and (item, tensor).
Bucket = tuple[Any, str, tuple[list[Any], list[Any]]]

_ALIGNMENT = 64
_PIECE_BYTES = 2**24
_MADV_HUGEPAGE, _MADV_POPULATE_WRITE = 14, 23
_MFD_CLOEXEC = 1


class _Place(NamedTuple):
    offset: int
    shape: torch.Size
    dtype: torch.dtype


def map_tensors(buckets: Iterable[Bucket], convert: Callable[[Any, Any], Any]) -> list[Bucket]:
    return [
        (path, key, (blobs, [(item, convert(item, tensor)) for item, tensor in tensors]))
        for path, key, (blobs, tensors) in buckets
    ]


class Snapshot(list[Bucket]):
    """Buckets whose tensors lie in one mapping of pageable memory, which a forked writer sees."""

    def __init__(self, memory: mmap.mmap, layout: list[Bucket]) -> None:
        self._contents = [(memory, layout)]

        def view(item: Any, place: _Place) -> torch.Tensor:
            offset, shape, dtype = place
            if not shape.numel():
                return torch.empty(shape, dtype=dtype, device="cpu")
            # Each tensor gets a storage of its own size: torch.save writes whole storages.
            flat = torch.frombuffer(memory, dtype=dtype, count=shape.numel(), offset=offset)
            return flat.view(shape)

        super().__init__(map_tensors(layout, view))

    def take(self) -> tuple[mmap.mmap, list[Bucket]]:
        """Empty it. The memory is freed when the caller lets go."""
        self.clear()
        return self._contents.pop()


def snapshot(buckets: list[Bucket]) -> Snapshot:
    """Copy every tensor to the host, also those that are there already, and wait for the copies."""
    size = 0

    def reserve(item: Any, tensor: torch.Tensor) -> _Place:
        nonlocal size
        place = _Place(size, tensor.shape, tensor.dtype)
        size += -(-tensor.nbytes // _ALIGNMENT) * _ALIGNMENT
        return place

    layout = map_tensors(buckets, reserve)
    memory = mmap.mmap(-1, max(size, 1), flags=mmap.MAP_PRIVATE)
    # Page faults cost more than the copy, so ask for few, and all at once. A kernel may decline.
    for advice in (_MADV_HUGEPAGE, _MADV_POPULATE_WRITE):
        with contextlib.suppress(OSError):
            memory.madvise(advice)
    staged = Snapshot(memory, layout)
    for (_, _, (_, sources)), (_, _, (_, copies)) in zip(buckets, staged, strict=True):
        for (_, source), (_, copy) in zip(sources, copies, strict=True):
            copy.copy_(source.detach())
    return staged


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


class SharedSnapshot:
    """A snapshot on its way to the persistent worker, where it unpickles as a snapshot again.

    Pickling moves it into a shared file piece by piece, so it is never held twice. That happens in
    the queue's own thread, while training goes on. Shared pages cost a third more to allocate than
    private ones, which is why staging does not use them from the start.
    """

    def __init__(self, staged: Snapshot) -> None:
        self._memory, self._layout = staged.take()

    def __reduce__(self) -> tuple[Any, ...]:
        try:
            file = SharedFile()
            with open(file.descriptor, "wb", closefd=False) as stream:
                for start in range(0, len(self._memory), _PIECE_BYTES):
                    stream.write(memoryview(self._memory)[start : start + _PIECE_BYTES])
                    self._memory.madvise(mmap.MADV_DONTNEED, start, _PIECE_BYTES)
        except OSError as error:
            # The queue would drop the request in silence. This way the worker fails, and the save.
            return _undeliverable, (str(error),)
        return _unpack, (file, self._layout)


def _unpack(file: SharedFile, layout: list[Bucket]) -> Snapshot:
    return Snapshot(mmap.mmap(file.descriptor, 0), layout)


def _undeliverable(cause: str) -> NoReturn:
    raise CheckpointError(
        f"The checkpoint could not be handed to its worker: {cause}. Free some host memory, or "
        "save synchronously."
    )
