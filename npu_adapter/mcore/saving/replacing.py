"""Saves into a folder that holds a checkpoint, which stays whole until the new one is."""

from __future__ import annotations

import os
import re
import shutil
import sys
import uuid
import weakref
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch.distributed as dist
from torch.distributed.checkpoint import FileSystemWriter

from npu_adapter.errors import CheckpointError
from npu_adapter.mcore.saving import integrity
from npu_adapter.mcore.saving.agreement import failing_together, on_first_rank

Method = Callable[..., Any]

#: A folder loads only while it has the first two, so they go first and come last.
INDEX_FILES = ("metadata.json", ".metadata", "common.pt", "integrity.json")

_DRAFT = ".saving-"
_CACHING_READER = "megatron.core.dist_checkpointing.strategies.cached_metadata_filesystem_reader"


class _Save:
    """One save. Unless the folder is free, it is written to a draft inside, and then moved up."""

    def __init__(self, folder: Any) -> None:
        self._folder = Path(os.path.abspath(folder))
        self.draft = on_first_rank(self._choose_draft)
        self._is_overtaken = False
        if self.draft:
            # On every rank, since each node may have a disk of its own.
            with failing_together():
                os.makedirs(self.draft, exist_ok=True)
        _unfinished.add(self)

    def _choose_draft(self) -> str | None:
        if not self._folder.is_dir():  # An object store's address, or Megatron's to report.
            return None
        others = [save for save in _unfinished if save._folder == self._folder]
        for draft in self._folder.glob(f"{_DRAFT}*"):
            if str(draft) not in (save.draft for save in others):
                shutil.rmtree(draft, ignore_errors=True)
        if others or any((self._folder / name).exists() for name in INDEX_FILES):
            return str(self._folder / f"{_DRAFT}{uuid.uuid4().hex}")
        return None

    def finish(self) -> None:
        _unfinished.discard(self)
        if not self.draft:
            if self._is_overtaken:
                on_first_rank(self._remove_the_old)
                raise CheckpointError(
                    f"A later save to {self._folder} ended while this one was writing there, so "
                    "both are lost. Finalize an asynchronous save before you save over it."
                )
            return
        for other in _unfinished:
            other._is_overtaken |= other._folder == self._folder
        draft = Path(self.draft)
        on_first_rank(self._remove_the_old)
        with failing_together():
            for file in draft.glob("*.distcp"):
                if re.search(rf"__{dist.get_rank()}_\d+\.distcp$", file.name):
                    file.replace(self._folder / file.name)
        on_first_rank(lambda: self._move_the_rest(draft))
        reader = getattr(sys.modules.get(_CACHING_READER), "CachedMetadataFileSystemReader", None)
        if clear := getattr(reader, "clear_metadata_cache", None):
            clear()

    def _remove_the_old(self) -> None:
        for file in [*(self._folder / n for n in INDEX_FILES), *self._folder.glob("*.distcp")]:
            file.unlink(missing_ok=True)

    def _move_the_rest(self, draft: Path) -> None:
        last = {".metadata": 1, "metadata.json": 2}
        for entry in sorted(draft.iterdir(), key=lambda entry: last.get(entry.name, 0)):
            # The zarr format has a folder for each tensor.
            shutil.rmtree(self._folder / entry.name, ignore_errors=True)
            entry.replace(self._folder / entry.name)
        shutil.rmtree(draft, ignore_errors=True)


# A save that failed drops out along with its request.
_unfinished: weakref.WeakSet[_Save] = weakref.WeakSet()


def save(
    original: Method, sharded_state_dict: Any, checkpoint_dir: Any, *args: Any, **kwargs: Any
) -> Any:
    """Around ``dist_checkpointing.save``."""
    attempt = _Save(checkpoint_dir)
    try:
        request = original(sharded_state_dict, attempt.draft or checkpoint_dir, *args, **kwargs)
    except BaseException:
        _unfinished.discard(attempt)
        raise
    if request is None:
        attempt.finish()
    else:
        request.add_finalize_fn(attempt.finish)
    return request


def finish(original: Method, self: Any, metadata: Any, results: Any) -> None:
    """Around the last step of torch's writer, which writes ``.metadata``."""
    if type(self).write_data is FileSystemWriter.write_data:
        entries = metadata.state_dict_metadata.values()
        planned = sum(len(entry.chunks) if hasattr(entry, "chunks") else 1 for entry in entries)
        # torch does not notice when one of its extra threads fails.
        if (written := sum(map(len, results))) < planned:
            raise CheckpointError(
                f"Only {written} of {planned} items were written to {self.path}. See the log "
                "above, make room or fix the folder, and save again."
            )
    original(self, metadata, results)
    path = os.path.join(self.path, ".metadata")
    if getattr(self, "use_collectives", True) and os.path.isfile(path):
        integrity.seal(path)
