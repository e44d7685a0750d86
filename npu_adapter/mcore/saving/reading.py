"""Reads Megatron's torch_dist checkpoints: those from GPUs too, and no truncated ones."""

from __future__ import annotations

import functools
import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

import torch

from npu_adapter.errors import CheckpointError

Method = Callable[..., Any]

# Ahead of torch's own readers, which start at 10.
_PRIORITY = 7

_folder: ContextVar[str | None] = ContextVar("checkpoint_being_read", default=None)


@functools.cache
def _register_reader() -> None:
    def keep_on_host(storage: Any, location: str) -> Any:
        # Outside Megatron's loaders, torch.load behaves as ever.
        return storage if _folder.get() is not None and location.startswith("cuda") else None

    torch.serialization.register_package(_PRIORITY, lambda storage: None, keep_on_host)


@contextmanager
def _reading(folder: Any) -> Iterator[None]:
    _register_reader()
    token = _folder.set(str(folder))
    try:
        yield
    finally:
        _folder.reset(token)


def load(
    original: Method, self: Any, sharded_state_dict: Any, checkpoint_dir: Any, *args: Any, **kw: Any
) -> Any:
    with _reading(checkpoint_dir):
        return original(self, sharded_state_dict, checkpoint_dir, *args, **kw)


def load_common_state_dict(original: Method, checkpoint_dir: Any, *args: Any, **kw: Any) -> Any:
    with _reading(checkpoint_dir):
        return original(checkpoint_dir, *args, **kw)


def create_local_plan(original: Method, self: Any) -> Any:
    """Each rank checks the files that it needs, before any rank reads from one."""
    plan = original(self)
    folder = _folder.get()
    # An object store's address is no folder.
    if folder and os.path.isdir(folder):
        _check_sizes(folder, [self.metadata.storage_data[i.storage_index] for i in plan.items])
    return plan


def _check_sizes(folder: str, places: list[Any]) -> None:
    needed: dict[str, int] = {}
    for place in places:
        path = os.path.join(folder, place.relative_path)
        needed[path] = max(needed.get(path, 0), place.offset + place.length)
    for path, size in sorted(needed.items()):
        if not os.path.isfile(path):
            fault = "is missing"
        elif (found := os.path.getsize(path)) < size:
            fault = f"is truncated: it has {found} bytes and needs at least {size}"
        else:
            continue
        raise CheckpointError(
            f"{path} {fault}. Copy the checkpoint again, or resume from an earlier one."
        )
