"""Reads distributed checkpoints: those from GPUs too, and no damaged ones.

Each rank checks the bytes that it is about to read, as it plans the read. torch exchanges the
outcome of that step before any rank reads. Where Megatron turns that off, it is exchanged here.
"""

from __future__ import annotations

import contextlib
import functools
import os
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any

import torch
from torch.distributed.checkpoint import CheckpointException, FileSystemReader
from torch.distributed.checkpoint.planner import LoadItemType

from npu_adapter.checkpoint.agreement import failing_together
from npu_adapter.errors import CheckpointError
from npu_adapter.mcore.saving import drafts, integrity, origin
from npu_adapter.patching.in_call import bind

Method = Callable[..., Any]

# Ahead of torch's own readers, which start at 10.
_PRIORITY = 7


@dataclass
class _Load:
    """One call of Megatron's into torch's loader."""

    #: The group that has yet to hear how this rank's check went, if there is one.
    waiting: list[Any]
    #: torch hides an error in reading the metadata behind one of its own.
    fault: CheckpointError | None = None

    def together(self) -> contextlib.AbstractContextManager[None]:
        return failing_together(self.waiting.pop()) if self.waiting else contextlib.nullcontext()


_load: ContextVar[_Load | None] = ContextVar("load_under_way", default=None)
# The groups, one or none, that are known to be loading together.
_collective: ContextVar[tuple[Any, ...]] = ContextVar("collective_load", default=())
_unshared: ContextVar[tuple[Any, ...]] = ContextVar("load_without_exchange", default=())


@contextlib.contextmanager
def _holding(variable: ContextVar[Any], value: Any) -> Iterator[None]:
    token = variable.set(value)
    try:
        yield
    finally:
        variable.reset(token)


def collectively(group: Any) -> contextlib.AbstractContextManager[None]:
    """Declare that every rank of the group makes the loads in this block."""
    return _holding(_collective, (group,))


@functools.cache
def _register_reader() -> None:
    def keep_on_host(storage: Any, location: str) -> Any:
        # Outside Megatron's loaders, torch.load behaves as ever.
        return storage if _load.get() is not None and location.startswith("cuda") else None

    torch.serialization.register_package(_PRIORITY, lambda storage: None, keep_on_host)


@contextlib.contextmanager
def reading(*groups: Any) -> Iterator[None]:
    """Around torch's loader: damage is raised as itself, and not inside torch's exception."""
    _register_reader()
    load = _Load(list(groups))
    try:
        with _holding(_load, load):
            yield
    except BaseException as error:
        failures = error.failures.values() if isinstance(error, CheckpointException) else ()
        causes = [load.fault, *(cause for cause, _ in failures)]
        with load.together():
            if found := next((c for c in causes if isinstance(c, CheckpointError)), None):
                raise CheckpointError(str(found)) from None
            raise


def _loading_together(original: Method, args: Any, kwargs: Any) -> tuple[Any, ...]:
    """``dist_checkpointing.load`` is known to be a collective only if it validates."""
    given = bind(original, args, kwargs).arguments
    if given.get("validate_access_integrity", True):
        return (given.get("process_group"),)
    return _collective.get()


def load_without_exchange(original: Method, *args: Any, **kwargs: Any) -> Any:
    with _holding(_unshared, _loading_together(original, args, kwargs)):
        return original(*args, **kwargs)


def before_load(original: Method, *args: Any, **kw: Any) -> contextlib.AbstractContextManager[None]:
    """For a check ahead of this call of ``dist_checkpointing.load``. Every rank must enter it."""
    groups = _loading_together(original, args, kw)
    return failing_together(*groups) if groups else contextlib.nullcontext()


def saved_entries(checkpoint_dir: Any) -> dict[str, Any] | None:
    """What ``.metadata`` lists. None for zarr, and for no checkpoint, which Megatron reports."""
    from megatron.core.dist_checkpointing import core

    config = core.maybe_load_config(str(checkpoint_dir))
    if config is None or config.sharded_backend == "zarr":
        return None
    with reading():
        return reader_of(checkpoint_dir).read_metadata().state_dict_metadata


def reader_of(checkpoint_dir: Any) -> Any:
    from megatron.core.dist_checkpointing.strategies import torch as strategies

    return getattr(strategies, "_get_filesystem_reader", FileSystemReader)(checkpoint_dir)


def load(original: Method, self: Any, sharded_state_dict: Any, *args: Any, **kwargs: Any) -> Any:
    from megatron.core.dist_checkpointing.dict_utils import nested_values

    # Megatron zeroes what may be padded, such as the embedding, before it plans the read.
    padded = [
        value.data.detach()
        for value in nested_values(sharded_state_dict)
        if getattr(value, "allow_shape_mismatch", False) and value.data is not None
    ]
    kept = [(data, data.to("cpu", copy=True)) for data in padded if not data.is_meta]
    try:
        with reading(*_unshared.get()):
            return original(self, sharded_state_dict, *args, **kwargs)
    except BaseException:
        for data, before in kept:
            data.copy_(before)
        raise


def load_common_state_dict(original: Method, *args: Any, **kwargs: Any) -> Any:
    with reading():
        return original(*args, **kwargs)


def load_common(original: Method, *args: Any, **kwargs: Any) -> Any:
    folder = bind(original, args, kwargs).arguments["checkpoint_dir"]
    # An object store's address is no folder.
    if os.path.isdir(folder):
        integrity.check_file(os.path.join(folder, "common.pt"))
        origin.check_common_state(folder)
    return original(*args, **kwargs)


def maybe_load_config(original: Method, checkpoint_dir: Any) -> Any:
    """Every reader of Megatron's begins here."""
    if checkpoint_dir:
        drafts.recover(checkpoint_dir)
    try:
        config = original(checkpoint_dir)
    except (ValueError, TypeError) as error:
        path = os.path.join(checkpoint_dir, "metadata.json")
        raise integrity.damaged(path, f"is truncated or damaged ({error})") from None
    if config and os.path.isfile(os.path.join(checkpoint_dir, ".metadata")):
        backends = config.sharded_backend, getattr(config, "common_backend", "torch")
        if backends not in (("torch_dist", "torch"), ("zarr", "torch")):
            path = os.path.join(checkpoint_dir, "metadata.json")
            raise integrity.damaged(path, f"is damaged (it names the backends {backends})")
    return config


def _is_plain(reader: Any) -> bool:
    """Other readers keep other formats, or keep them elsewhere."""
    return type(reader).read_data is FileSystemReader.read_data and os.path.isdir(reader.path)


def read_metadata(original: Method, self: Any, *args: Any, **kwargs: Any) -> Any:
    if not _is_plain(self) or kwargs.get("rank") is not None:
        return original(self, *args, **kwargs)
    path = os.path.join(self.path, ".metadata")
    try:
        drafts.recover(self.path)
        integrity.check_seal(path)
        return original(self, *args, **kwargs)
    except FileNotFoundError:
        _note(integrity.damaged(path, "is missing"))
        raise
    except CheckpointError as error:
        raise _note(error) from None
    except Exception as error:  # Damage can trip pickle in any way.
        raise _note(integrity.damaged(path, f"cannot be read ({error!r})")) from error


def _note(fault: CheckpointError) -> CheckpointError:
    if load := _load.get():
        load.fault = fault
    return fault


def prepare_local_plan(original: Method, self: Any, plan: Any) -> Any:
    with (_load.get() or _Load([])).together():
        if _is_plain(self):
            integrity.check_archives(filter(None, (_archive(self, item) for item in plan.items)))
    return original(self, plan)


def _archive(reader: Any, item: Any) -> integrity.Archive | None:
    name, place = item.storage_index.fqn, reader.storage_data.get(item.storage_index)
    if place is None:
        path = os.path.join(reader.path, ".metadata")
        raise integrity.damaged(path, f"is damaged (it has no place for {name})")
    # Compressed, or bytes in whatever form somebody else's planner gave them.
    if place.transform_descriptors or (item.type is LoadItemType.BYTE_IO and not _load.get()):
        return None
    path = os.path.join(reader.path, place.relative_path)
    return integrity.Archive(path, place.offset, place.length, name, origin.recorded(place))
