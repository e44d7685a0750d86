"""Takes the snapshot that a save writes: one copy of each tensor, made by the training process."""

from __future__ import annotations

import contextlib
import mmap
import os
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import torch

from npu_adapter.resume.shared_file import SharedFile

# Megatron's WriteBucket: path, storage key, and lists of (item, bytes) and (item, tensor).
Bucket = tuple[Any, str, tuple[list[Any], list[Any]]]

_ALIGNMENT = 64
_MADV_POPULATE_WRITE = 23


class _Place(NamedTuple):
    offset: int
    shape: torch.Size
    dtype: torch.dtype


def _map_tensors(buckets: Iterable[Bucket], convert: Callable[[Any, Any], Any]) -> list[Bucket]:
    return [
        (path, key, (blobs, [(item, convert(item, tensor)) for item, tensor in tensors]))
        for path, key, (blobs, tensors) in buckets
    ]


class Snapshot(list[Bucket]):
    """Buckets whose tensors lie in one shared file, so that a worker gets them without a copy."""

    def __init__(self, file: SharedFile, layout: list[Bucket]) -> None:
        self._source: tuple[Any, ...] = file, layout
        memory = mmap.mmap(file.descriptor, 0)
        # Faulting all pages in at once is cheaper than one by one. Linux can from 5.14.
        with contextlib.suppress(OSError):
            memory.madvise(_MADV_POPULATE_WRITE)

        def view(item: Any, place: _Place) -> torch.Tensor:
            offset, shape, dtype = place
            if not shape.numel():
                return torch.empty(shape, dtype=dtype, device="cpu")
            # Each tensor gets a storage of its own size: torch.save writes whole storages.
            flat = torch.frombuffer(memory, dtype=dtype, count=shape.numel(), offset=offset)
            return flat.view(shape)

        super().__init__(_map_tensors(layout, view))

    def __reduce__(self) -> tuple[Any, ...]:
        return Snapshot, self._source

    def release(self) -> None:
        self.clear()
        self._source = ()


def snapshot(buckets: list[Bucket]) -> Snapshot:
    """Copy every tensor to the host, also those that are there already, and wait for the copies."""
    size = 0

    def reserve(item: Any, tensor: torch.Tensor) -> _Place:
        nonlocal size
        place = _Place(size, tensor.shape, tensor.dtype)
        size += -(-tensor.numel() * tensor.element_size() // _ALIGNMENT) * _ALIGNMENT
        return place

    layout = _map_tensors(buckets, reserve)
    file = SharedFile()
    os.ftruncate(file.descriptor, max(size, 1))
    staged = Snapshot(file, layout)
    for (_, _, (_, sources)), (_, _, (_, copies)) in zip(buckets, staged, strict=True):
        for (_, source), (_, copy) in zip(sources, copies, strict=True):
            copy.copy_(source.detach())
    return staged


class _Withholding:
    """A planner that shows Megatron no data, or it would clone host views before we copy them."""

    def __init__(self, planner: Any) -> None:
        self._planner = planner
        self.tensors: dict[int, torch.Tensor] = {}

    def __getattr__(self, name: str) -> Any:
        return getattr(self._planner, name)

    def resolve_data(self, item: Any) -> Any:
        data = self._planner.resolve_data(item)
        if not isinstance(data, torch.Tensor):
            return data
        self.tensors[id(item)] = data
        return torch.empty(0, device="meta")


def prepare_write_data(original: Callable[..., None], self: Any, plan: Any, planner: Any) -> None:
    withholding = _Withholding(planner)
    original(self, plan, withholding)
    self.write_buckets = _map_tensors(
        self.write_buckets, lambda item, _: withholding.tensors[id(item)]
    )


def get_save_function_and_args(original: Callable[..., Any], self: Any) -> tuple[Any, Any, Any]:
    """Stage now. The request that Megatron builds from this then holds no live tensor."""
    save, preload, args = original(self)
    if preload is None:
        return save, preload, args
    rank, _, results = args
    staged = preload()
    # From here on the writer only counts its buckets.
    self.write_buckets = [(path, key, ([], [])) for path, key, _ in self.write_buckets]
    return save, None, [rank, staged, results]
