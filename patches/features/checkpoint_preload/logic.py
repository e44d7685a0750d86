"""Stages and writes for Megatron's own writer, which still plans the save and finalizes it."""

from __future__ import annotations

import functools
import os
import queue
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import torch

from npu_adapter.checkpoint.snapshot import Bucket, Snapshot, map_tensors, snapshot
from npu_adapter.errors import CheckpointError
from npu_adapter.mcore.saving import origin
from npu_adapter.mcore.saving.report import Report, cause_of, report_on
from npu_adapter.patching import Original, Overlay


def preload_tensors(
    original: Original, write_buckets: list[Bucket], non_blocking: bool = True
) -> Snapshot:
    return snapshot(write_buckets)


def prepare_write_data(original: Callable[..., None], self: Any, plan: Any, planner: Any) -> None:
    """Show Megatron no tensor, or it would clone host views before we copy them."""
    tensors: dict[int, torch.Tensor] = {}

    def resolve_data(item: Any) -> Any:
        if not isinstance(data := planner.resolve_data(item), torch.Tensor):
            return data
        tensors[id(item)] = data
        return torch.empty(0, device="meta")

    original(self, plan, Overlay(planner, resolve_data=resolve_data))
    self.write_buckets = map_tensors(self.write_buckets, lambda item, _: tensors[id(item)])


def get_save_function_and_args(original: Original, self: Any) -> tuple[Any, Any, Any]:
    """Stage now. The request that Megatron builds from this then holds no live tensor."""
    save, preload, args = original(self)
    if preload is None:
        return save, preload, args
    rank, _, report = args
    staged = preload()
    # From here on the writer only counts its buckets.
    self.write_buckets = [(path, key, ([], [])) for path, key, _ in self.write_buckets]
    return functools.partial(_write_buckets, *save.args), None, [rank, staged, report]


def get_write_results_queue(mp_mode: Any = None) -> Report:
    return Report()


def _write_buckets(transforms: list[Any], *args: Any) -> None:
    """Write each bucket with Megatron's own function, in a thread.

    Up to 0.16 Megatron forks a process for each, and waits for ever if one dies.
    """
    # From 0.13 the first of these says whether to write through the multi-storage client.
    *use_msc, _rank, buckets, report = args
    options = {"use_msc": True} if any(use_msc) else {}

    def write() -> dict[int, Any]:
        with ThreadPoolExecutor(len(buckets) or 1) as pool:
            jobs = [pool.submit(_write, transforms, *job, options) for job in enumerate(buckets)]
            return {index: job.result() for index, job in enumerate(jobs)}

    report_on(write, buckets, report)


def _write(transforms: list[Any], index: int, bucket: Bucket, options: dict[str, Any]) -> Any:
    from megatron.core.dist_checkpointing.strategies.filesystem_async import FileSystemWriterAsync

    results: queue.Queue[Any] = queue.Queue()
    unfinished: queue.Queue[int] = queue.Queue()
    unfinished.put(index)
    FileSystemWriterAsync.write_preloaded_data(
        transforms, index, bucket, results, unfinished, use_fsync=True, **options
    )
    _, result = results.get_nowait()
    if isinstance(result, Exception):
        raise CheckpointError(f"Writing {bucket[0]} failed: {cause_of(result)}")
    origin.record(os.path.dirname(bucket[0]), result)
    return result


def resident_bytes() -> int:
    with open("/proc/self/statm", encoding="ascii") as statm:
        return int(statm.read().split()[1]) * os.sysconf("SC_PAGE_SIZE")
