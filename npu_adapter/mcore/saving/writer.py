"""Writes a rank's files, and reports in a way that cannot hang: no report means failure."""

from __future__ import annotations

import os
import pickle
import queue
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from npu_adapter.errors import CheckpointError
from npu_adapter.log import logger
from npu_adapter.mcore.saving import origin
from npu_adapter.mcore.saving.shared_file import SharedFile
from npu_adapter.mcore.saving.staging import Bucket, Snapshot

_AFTERMATH = "This checkpoint is incomplete, and earlier ones are untouched."


class Report:
    """Stands in for Megatron's results queue, for one save.

    That queue is served by a spawned process, which imports the whole training script again, and
    it hands results to whichever of two overlapping saves asks first.
    """

    def __init__(self) -> None:
        self._file = SharedFile()

    def put(self, outcome: Any) -> None:
        with open(self._file.descriptor, "wb", closefd=False) as stream:
            pickle.dump(outcome, stream)

    def get_nowait(self) -> Any:
        descriptor = self._file.descriptor
        try:
            return pickle.loads(os.pread(descriptor, os.fstat(descriptor).st_size, 0))
        except (EOFError, pickle.UnpicklingError):
            return death_of_writer()


def death_of_writer() -> CheckpointError:
    return CheckpointError(
        f"The checkpoint writer died before it had finished. {_AFTERMATH} See the log above, and "
        "whether the host ran out of memory."
    )


def get_write_results_queue(mp_mode: Any = None) -> Report:
    return Report()


def write_buckets(transforms: list[Any], *args: Any) -> None:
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


def report_on(write: Callable[[], Any], buckets: list[Bucket], report: Report) -> None:
    try:
        outcome = write()
    except Exception as error:
        # As text, since not every exception survives pickling.
        outcome = CheckpointError(
            f"{error}. {_AFTERMATH} Make room or fix the folder, and save again."
        )
        # Only the first rank raises with the cause, and a launcher may end it before it can.
        logger.error("%s", outcome)
    if isinstance(buckets, Snapshot):
        # A persistent worker would hold on to it until the next save has been staged.
        buckets.take()
    report.put(outcome)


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


def cause_of(error: BaseException) -> BaseException:
    """torch.save buries a full disk under an error about its archive."""
    while not isinstance(error, OSError) and error.__context__:
        error = error.__context__
    return error


def resident_bytes() -> int:
    with open("/proc/self/statm", encoding="ascii") as statm:
        return int(statm.read().split()[1]) * os.sysconf("SC_PAGE_SIZE")
