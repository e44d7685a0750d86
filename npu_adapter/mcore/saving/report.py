"""How a writer tells its rank of the outcome. It cannot hang: no report means failure."""

from __future__ import annotations

import os
import pickle
from collections.abc import Callable
from typing import Any

from npu_adapter.checkpoint.async_calls import AFTERMATH, death_of_writer
from npu_adapter.checkpoint.snapshot import Bucket, SharedFile, Snapshot
from npu_adapter.errors import CheckpointError
from npu_adapter.log import logger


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


def report_on(write: Callable[[], Any], buckets: list[Bucket], report: Report) -> None:
    try:
        outcome = write()
    except Exception as error:
        # As text, since not every exception survives pickling.
        outcome = CheckpointError(
            f"{error}. {AFTERMATH} Make room or fix the folder, and save again."
        )
        # Only the first rank raises with the cause, and a launcher may end it before it can.
        logger.error("%s", outcome)
    if isinstance(buckets, Snapshot):
        # A persistent worker would hold on to it until the next save has been staged.
        buckets.take()
    report.put(outcome)


def cause_of(error: BaseException) -> BaseException:
    """torch.save buries a full disk under an error about its archive."""
    while not isinstance(error, OSError) and error.__context__:
        error = error.__context__
    return error
