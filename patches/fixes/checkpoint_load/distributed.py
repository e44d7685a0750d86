"""Reads distributed checkpoints: those from GPUs too, and no damaged ones.

Each rank checks the bytes that it is about to read, as it plans the read. torch exchanges the
outcome of that step before any rank reads. Where Megatron turns that off, it is exchanged here.
"""

from __future__ import annotations

import os
from contextvars import ContextVar
from typing import Any

from torch.distributed.checkpoint import FileSystemReader
from torch.distributed.checkpoint.planner import LoadItemType

from npu_adapter.errors import CheckpointError
from npu_adapter.mcore.saving import drafts, integrity, origin
from npu_adapter.mcore.saving.reading import Load, loading_together, reading, restoring, under_way
from npu_adapter.patching import Original, bind, holding

_unshared: ContextVar[tuple[Any, ...]] = ContextVar("load_without_exchange", default=())


def load_without_exchange(original: Original, *args: Any, **kwargs: Any) -> Any:
    with holding(_unshared, tuple(loading_together(original, args, kwargs))):
        return original(*args, **kwargs)


def load(original: Original, self: Any, sharded_state_dict: Any, *args: Any, **kwargs: Any) -> Any:
    from megatron.core.dist_checkpointing.dict_utils import nested_values

    with restoring(on=BaseException) as keep:
        # Megatron zeroes what may be padded, such as the embedding, before it plans the read.
        values = nested_values(sharded_state_dict)
        keep(value.data for value in values if getattr(value, "allow_shape_mismatch", False))
        with reading(*_unshared.get()):
            return original(self, sharded_state_dict, *args, **kwargs)


def load_common_state_dict(original: Original, *args: Any, **kwargs: Any) -> Any:
    with reading():
        return original(*args, **kwargs)


def load_common(original: Original, *args: Any, **kwargs: Any) -> Any:
    folder = bind(original, args, kwargs).arguments["checkpoint_dir"]
    # An object store's address is no folder.
    if os.path.isdir(folder):
        integrity.check_file(os.path.join(folder, "common.pt"))
        origin.check_common_state(folder)
    return original(*args, **kwargs)


def maybe_load_config(original: Original, checkpoint_dir: Any) -> Any:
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


def read_metadata(original: Original, self: Any, *args: Any, **kwargs: Any) -> Any:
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
    if load := under_way.get():
        load.fault = fault
    return fault


def prepare_local_plan(original: Original, self: Any, plan: Any) -> Any:
    with (under_way.get() or Load([])).together():
        if _is_plain(self):
            integrity.check_archives(filter(None, (_archive(self, item) for item in plan.items)))
    return original(self, plan)


def _archive(reader: Any, item: Any) -> integrity.Archive | None:
    name, place = item.storage_index.fqn, reader.storage_data.get(item.storage_index)
    if place is None:
        path = os.path.join(reader.path, ".metadata")
        raise integrity.damaged(path, f"is damaged (it has no place for {name})")
    # Compressed, or bytes in whatever form somebody else's planner gave them.
    if place.transform_descriptors or (item.type is LoadItemType.BYTE_IO and not under_way.get()):
        return None
    path = os.path.join(reader.path, place.relative_path)
    return integrity.Archive(path, place.offset, place.length, name, origin.recorded(place))
