"""Which device tensors hold real values. The others have only a shape, and read as zeros."""

from __future__ import annotations

import sys
from collections.abc import Iterable, Iterator
from types import FrameType
from typing import Any

import torch
from torch import Tensor

from npu_adapter.emulator.native import runtime
from npu_adapter.errors import AdapterError

# Lengths, masks and routes decide shapes, so they are computed up to a far larger size.
_MOST_NUMBERS = 2**12
_MOST_INTEGERS = 2**22
_MOST_FLAGS = 2**26
_LIBRARIES = ("torch", "torch_npu", "npu_adapter", "megatron")


def tensors_in(values: Iterable[Any]) -> Iterator[Tensor]:
    for value in values:
        if isinstance(value, Tensor):
            yield value
        elif isinstance(value, list | tuple):
            yield from tensors_in(value)


def is_known(tensor: Tensor) -> bool:
    return tensor.is_cpu or not getattr(tensor.untyped_storage(), "holds_no_values", False)


def forget(tensor: Tensor) -> None:
    if not tensor.is_cpu:
        vars(tensor.untyped_storage())["holds_no_values"] = True


def overwritten(tensor: Tensor) -> None:
    """Note that real values are about to fill the tensor."""
    storage = tensor.untyped_storage()
    if tensor.nbytes == storage.nbytes():
        vars(storage).pop("holds_no_values", None)


def write(tensor: Tensor, data: Tensor) -> None:
    """Give a device tensor the values of a host tensor, without a launch."""
    overwritten(tensor)
    runtime.on_host(tensor).copy_(data.view(tensor.shape))


def is_small(count: int, dtype: torch.dtype) -> bool:
    if dtype.is_floating_point or dtype.is_complex:
        return count <= _MOST_NUMBERS
    return count <= (_MOST_FLAGS if dtype.itemsize == 1 else _MOST_INTEGERS)


def is_computed(tensor: Tensor) -> bool:
    return is_small(tensor.numel(), tensor.dtype) and is_known(tensor)


def read_on_host(tensor: Tensor) -> None:
    """A loss may be logged as zero. A script's own count or condition may not be guessed."""
    if not tensor.is_floating_point() and not is_known(tensor):
        reader = next(_frames_outside("torch", "torch_npu", __package__), None)
        if reader and not _is_in(reader, *_LIBRARIES):
            raise needed("reads a count or a condition from a tensor")


def needed(use: str) -> AdapterError:
    frame = next(_frames_outside("torch", "torch_npu", __package__), None)
    script = next(_frames_outside(*_LIBRARIES), None)
    places = dict.fromkeys(f"{f.f_code.co_filename}:{f.f_lineno}" for f in (frame, script) if f)
    return AdapterError(
        f"{', called from '.join(places) or 'A backward pass'} {use} whose values depend on the "
        "weights. A plan has only their shapes. Leave that code out, or dry-run a smaller job "
        "with npu-adapter run --emulate."
    )


def _frames_outside(*packages: str) -> Iterator[FrameType]:
    frame: FrameType | None = sys._getframe()
    while frame is not None:
        if not _is_in(frame, *packages, "npu_adapter.forwarding"):
            yield frame
        frame = frame.f_back


def _is_in(frame: FrameType, *packages: str) -> bool:
    module = f"{frame.f_globals.get('__name__')}."
    return any(module.startswith(f"{package}.") for package in packages)
