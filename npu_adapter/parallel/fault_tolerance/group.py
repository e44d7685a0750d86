"""An HCCL process group that torchft can abort and rebuild."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist

from npu_adapter import torch_compat
from npu_adapter.errors import UnsupportedError
from npu_adapter.parallel.fault_tolerance.extra import require_torchft
from npu_adapter.patching.in_call import swapped

require_torchft()

from torchft.process_group import ProcessGroupWrapper  # noqa: E402


class ProcessGroupHCCL(ProcessGroupWrapper):
    """The counterpart of ``torchft.ProcessGroupNCCL``, for ``torchft.Manager``.

    Waiting for a collective blocks the host. If the collective fails or takes longer than
    `timeout`, the wait raises, and the group stays aborted until the next ``configure``.
    """

    _pg: dist.ProcessGroup | None

    def __init__(self, timeout: timedelta = timedelta(seconds=60)) -> None:
        _refuse_derived_communicators()
        super().__init__(timeout)
        self._backend: Any = None
        self._error: Exception | None = None

    def getBackendName(self) -> str:
        return "torchft-hccl"

    def errored(self) -> Exception | None:
        return self._error

    def abort(self, errored: bool = True) -> None:
        backend, self._backend, self._pg = self._backend, None, None
        self._error = self._error or RuntimeError("the HCCL group was aborted")
        super().abort(errored)
        if backend is not None:
            # The abort() that torchft would call does nothing on HCCL.
            backend.abort_hccl_comm("torchft")

    def shutdown(self) -> None:
        self.abort(errored=False)

    def _create_pg(self, store: dist.Store, rank: int, world_size: int) -> dist.ProcessGroup:
        from torch_npu._C._distributed_c10d import ProcessGroupHCCL as Backend

        options = Backend.Options()
        torch_compat.set_timeout(options, self._timeout)
        options.group_id = f"torchft_{self._quorum_id}_{self._group_rank}"
        # torch_npu takes a group without ranks for the job's default group.
        options.global_ranks_in_group = self._global_ranks or list(range(world_size))
        # Read once, by this group alone. Otherwise a watchdog ends the process on any failure.
        # torch_npu 2.10.0 knows only the shorter name.
        with swapped(os.environ, TORCH_HCCL_BLOCKING_WAIT="1", HCCL_BLOCKING_WAIT="1"):
            self._backend = Backend(store, rank, world_size, options)
        group = torch_compat.group_around(self._backend, "npu", store, rank, world_size)
        self._error = None
        return group

    @contextmanager
    def _run_context(self) -> Iterator[None]:
        if self._pg is None:
            raise RuntimeError(
                "The HCCL group is aborted or not yet configured. Start a new quorum."
            ) from self._error
        with self._aborting_on_error(self._backend):
            yield

    def _wrap_work(self, work: dist.Work | None, opts: object) -> dist.Work:
        backend = self._backend

        def finish(timeout: timedelta | None) -> None:
            # A synchronous call has no work.
            if work is not None:
                with self._aborting_on_error(backend):
                    work.wait(timeout or self._timeout)

        return _Work(work, finish)

    @contextmanager
    def _aborting_on_error(self, backend: Any) -> Iterator[None]:
        try:
            yield
        except RuntimeError as error:
            # The failure of an earlier quorum's work says nothing about the present group.
            if backend is self._backend:
                self._error = error
                self.abort()
            raise


class _Work(dist.Work):
    def __init__(self, work: dist.Work | None, finish: Callable[[timedelta | None], None]) -> None:
        super().__init__()
        self._work, self._finish = work, finish

    def wait(self, timeout: timedelta | None = None) -> bool:
        self._finish(timeout)
        return True

    def block_current_stream(self) -> None:
        self.wait()

    def get_future(self) -> torch.futures.Future:
        """HCCL's own future is complete from the start, and would hide a failure."""
        future: torch.futures.Future = torch.futures.Future()
        try:
            self.wait()
            future.set_result(self._work and self._work.get_future().wait())
        except RuntimeError as error:
            future.set_exception(error)
        return future


def _refuse_derived_communicators() -> None:
    derived = {"RANK_TABLE_FILE": ("",), "ROOTINFO_SUBCOMM_ENABLE": ("", "0")}
    for name, harmless in derived.items():
        if os.environ.get(name, "") not in harmless:
            raise UnsupportedError(
                f"With {name} set, torch_npu derives each group from the default one, which holds "
                f"only this replica. Unset {name} to use fault tolerance."
            )
