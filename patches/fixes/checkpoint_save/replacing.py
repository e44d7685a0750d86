"""Saves into a folder that holds a checkpoint, which stays whole until the new one is."""

from __future__ import annotations

import os
import sys
from functools import partial
from typing import Any

from torch.distributed.checkpoint import FileSystemWriter

from npu_adapter.checkpoint.agreement import on_first_rank
from npu_adapter.errors import CheckpointError
from npu_adapter.mcore.saving import drafts, integrity, origin
from npu_adapter.patching import Original

_CACHING_READER = "megatron.core.dist_checkpointing.strategies.cached_metadata_filesystem_reader"


def save(
    original: Original, sharded_state_dict: Any, checkpoint_dir: Any, *args: Any, **kwargs: Any
) -> Any:
    """Around ``dist_checkpointing.save``."""
    if drafts.is_draft(checkpoint_dir) or not on_first_rank(partial(_is_folder, checkpoint_dir)):
        return original(sharded_state_dict, checkpoint_dir, *args, **kwargs)
    draft = drafts.Draft(checkpoint_dir)
    try:
        request = original(sharded_state_dict, str(draft.path), *args, **kwargs)
    except BaseException:
        draft.release()
        raise
    if request is None:
        finish_draft(draft)
    else:
        request.add_finalize_fn(partial(finish_draft, draft))
    return request


def _is_folder(destination: Any) -> bool:
    """If not, it is an object store's address, or Megatron's to report."""
    from megatron.core.dist_checkpointing import check_is_distributed_checkpoint

    if "://" in str(destination) and check_is_distributed_checkpoint(destination):
        raise CheckpointError(
            f"{destination} holds a checkpoint. An object store cannot replace it in one step, so "
            "a failed save would lose it. Save under another name, or remove it first."
        )
    return os.path.isdir(destination)


def finish_draft(draft: drafts.Draft) -> None:
    draft.finish()
    reader = getattr(sys.modules.get(_CACHING_READER), "CachedMetadataFileSystemReader", None)
    if clear := getattr(reader, "clear_metadata_cache", None):
        clear()


def write_data(original: Original, self: Any, plan: Any, planner: Any) -> Any:
    """Around the step of torch's writer that writes this rank's files."""
    written = original(self, plan, planner)
    origin.record(self.path, written.wait())
    return written


def finish(original: Original, self: Any, metadata: Any, results: Any) -> None:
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
        integrity.seal(path, origin.note_on_common_state(self.path))
