"""An asynchronous save with torch's own writer, in three steps: plan and stage, write, finalize.

Names and signatures are those by which Megatron calls nvidia-resiliency-ext.
"""

from __future__ import annotations

import dataclasses
import io
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed import checkpoint
from torch.distributed.checkpoint import FileSystemWriter, SavePlan

from npu_adapter.checkpoint.agreement import failing_together, on_first_rank
from npu_adapter.checkpoint.snapshot import Bucket, Snapshot, snapshot
from npu_adapter.errors import CheckpointError, UnsupportedError
from npu_adapter.mcore.saving import origin
from npu_adapter.mcore.saving.report import Report, cause_of, report_on


class FileSystemWriterAsync(FileSystemWriter):
    """To ``torch.distributed.checkpoint.save``, a writer that only takes a snapshot."""

    def __init__(
        self,
        path: Any,
        *,
        thread_count: int = 1,
        separation_hint: str | None = None,
        # These change only how NVIDIA's writer stages tensors, or reaches an object store.
        use_cpu_shm_for_gpu_tensors: bool = False,
        use_cached_data_structure: bool = False,
        use_msc: bool = False,
    ) -> None:
        if "://" in str(path):
            raise UnsupportedError(
                f"An asynchronous save needs a folder, and {path} is none. Save synchronously."
            )
        super().__init__(path, thread_count=thread_count)
        self._hint = separation_hint
        self._staged: list[Snapshot] = []
        self.report = Report()
        self.metadata: Any = None

    def write_data(self, plan: SavePlan, planner: Any) -> Any:
        buckets: dict[str, Bucket] = {}
        for item in plan.items:
            # The hinted keys get files of their own, which can later be removed.
            hint = self._hint if self._hint and item.index.fqn.startswith(self._hint) else ""
            if hint not in buckets:
                names = plan.storage_data
                buckets[hint] = dataclasses.replace(names, prefix=hint + names.prefix), "", ([], [])
            data = planner.resolve_data(item)
            buckets[hint][2][isinstance(data, torch.Tensor)].append((item, data))
        nothing: Bucket = plan.storage_data, "", ([], [])
        self._staged.append(snapshot(list(buckets.values()) or [nothing]))
        done: Any = torch.futures.Future()
        done.set_result([])
        return done

    def finish(self, metadata: Any, results: Any) -> None:
        self.metadata = metadata

    def get_save_function_and_args(self) -> tuple[Callable[..., None], None, list[Any]]:
        return _write, None, [(self.path, self.thread_count), self._staged.pop(), self.report]


class _StagedData:
    """All that torch's writer asks of a planner."""

    def __init__(self, items: list[Any]) -> None:
        self._data = {id(item): data for item, data in items}

    def resolve_data(self, item: Any) -> torch.Tensor | io.BytesIO:
        return self._data[id(item)]


def _unsharded_bytes(pair: tuple[Any, torch.Tensor]) -> int:
    """What a synchronous save orders its tensors by."""
    item, tensor = pair
    return item.tensor_data.size.numel() * tensor.element_size()


def _write(destination: tuple[Any, int], staged: Snapshot, report: Report) -> None:
    path, threads = destination
    # Copying ahead is for device tensors, and would start the device in this process.
    writer = FileSystemWriter(path, thread_count=threads, per_thread_copy_ahead=0)

    def write(names: Any, blobs: list[Any], tensors: list[Any]) -> list[Any]:
        items = [*blobs, *sorted(tensors, key=_unsharded_bytes)]
        plan = SavePlan([item for item, _ in items], storage_data=names)
        files = f"{path}/{names.prefix}*.distcp"
        try:
            results = writer.write_data(plan, _StagedData(items)).wait()  # type: ignore[arg-type]
        except Exception as error:
            raise CheckpointError(f"Writing {files} failed: {cause_of(error)}") from error
        if len(results) < len(items):
            raise CheckpointError(f"Writing {files} failed in a thread: see the log above")
        origin.record(path, results)
        return results

    report_on(lambda: [r for names, _, data in staged for r in write(names, *data)], staged, report)


def save_state_dict_async_plan(
    state_dict: Any,
    storage_writer: FileSystemWriterAsync,
    process_group: None = None,
    coordinator_rank: int = 0,
    planner: Any = None,
    **caching: Any,
) -> tuple[FileSystemWriterAsync]:
    """Megatron always passes the whole job and its first rank. Plans are never cached."""
    checkpoint.save(state_dict, storage_writer=storage_writer, planner=planner)
    return (storage_writer,)


def save_state_dict_async_finalize(pending: Any) -> None:
    # 0.20 unpacks what the plan returned, and 0.21 does not.
    (writer,) = pending if isinstance(pending, tuple) else (pending,)
    with failing_together():
        written = writer.report.get_nowait()
        if isinstance(written, Exception):
            raise written
    results: Any = [None] * dist.get_world_size() if dist.get_rank() == 0 else None
    dist.gather_object(written, results)
    on_first_rank(lambda: FileSystemWriter(writer.path).finish(writer.metadata, results))
