"""The part of nvidia-resiliency-ext that Megatron saves through, once it has no writer."""

from __future__ import annotations

import importlib.util
from types import ModuleType
from typing import Any

from torch.distributed.checkpoint import FileSystemReader

from npu_adapter.translation.stand_ins import module

_NVIDIA = "nvidia_resiliency_ext"


class _UncachedReader(FileSystemReader):
    """A cache by path would outlive a checkpoint that is saved over."""

    def __init__(self, path: Any, cache_metadata: bool = True) -> None:
        super().__init__(path)

    @staticmethod
    def clear_metadata_cache() -> None:
        pass


def build() -> ModuleType:
    if importlib.util.find_spec("megatron.core.dist_checkpointing.strategies.filesystem_async"):
        raise ModuleNotFoundError(f"No module named {_NVIDIA!r}", name=_NVIDIA)
    from npu_adapter.checkpoint import async_calls
    from npu_adapter.mcore.saving import async_writer

    parts: dict[str, dict[str, Any]] = {
        "core": {
            "AsyncCallsQueue": async_calls.AsyncCallsQueue,
            "AsyncRequest": async_calls.AsyncRequest,
        },
        "filesystem_async": {
            "FileSystemWriterAsync": async_writer.FileSystemWriterAsync,
            # Each save has a report of its own instead.
            "get_write_results_queue": lambda mp_mode=None: None,
            "_results_queue": None,
        },
        "state_dict_saver": {
            "CheckpointMetadataCache": _NoCache,
            "save_state_dict_async_plan": async_writer.save_state_dict_async_plan,
            "save_state_dict_async_finalize": async_writer.save_state_dict_async_finalize,
        },
        "cached_metadata_filesystem_reader": {"CachedMetadataFileSystemReader": _UncachedReader},
    }
    package = f"{_NVIDIA}.checkpointing.async_ckpt"
    modules = {name: module(f"{package}.{name}", **members) for name, members in parts.items()}
    checkpointing = module(f"{_NVIDIA}.checkpointing", async_ckpt=module(package, **modules))
    return module(_NVIDIA, checkpointing=checkpointing)


class _NoCache:
    def set_cached_global_metadata(self, metadata: Any) -> None:
        pass
