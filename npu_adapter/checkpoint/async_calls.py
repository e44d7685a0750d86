"""Runs asynchronous saves in other processes. Neither they nor their rank wait for a dead other.

Names and signatures are those by which Megatron calls nvidia-resiliency-ext.
"""

from __future__ import annotations

import multiprocessing
import multiprocessing.util
import os
import threading
from collections import deque
from collections.abc import Callable, Sequence
from concurrent import futures
from concurrent.futures.process import BrokenProcessPool
from typing import Any, ClassVar, NamedTuple

import torch
import torch.distributed as dist

from npu_adapter.checkpoint.agreement import failing_together
from npu_adapter.checkpoint.snapshot import SharedSnapshot, Snapshot
from npu_adapter.errors import CheckpointError
from npu_adapter.log import warn_once
from npu_adapter.torch_compat import collective_device

AFTERMATH = "This checkpoint is incomplete, and earlier ones are untouched."
# Before multiprocessing closes its queues, which it does at priority 10.
_EXIT_PRIORITY = 20


class AsyncRequest(NamedTuple):
    """A function to run in the background, and those that every rank then calls."""

    async_fn: Callable[..., Any] | None
    async_fn_args: Sequence[Any]
    finalize_fns: list[Callable[[], Any]]
    async_fn_kwargs: dict[str, Any] | None = None
    preload_fn: Callable[[], Any] | None = None

    def add_finalize_fn(self, fn: Callable[[], Any]) -> None:
        self.finalize_fns.append(fn)

    def execute_sync(self) -> None:
        function, args, kwargs = _call_of(self)
        function(*args, **kwargs)
        for finalize in self.finalize_fns:
            finalize()


def _nothing(*args: Any, **kwargs: Any) -> None:
    pass


def _call_of(request: AsyncRequest) -> tuple[Callable[..., Any], list[Any], dict[str, Any]]:
    args = list(request.async_fn_args)
    if request.preload_fn:
        args[1] = request.preload_fn()
    return request.async_fn or _nothing, args, request.async_fn_kwargs or {}


def death_of_writer() -> CheckpointError:
    return CheckpointError(
        f"The checkpoint writer died before it had finished. {AFTERMATH} See the log above, and "
        "whether the host ran out of memory."
    )


def _end_with_the_rank() -> None:
    def watch(rank: Any) -> None:
        rank.join()
        os._exit(1)

    threading.Thread(target=watch, args=(multiprocessing.parent_process(),), daemon=True).start()


def _run_forked(function: Callable[..., Any], args: list[Any], kwargs: dict[str, Any]) -> None:
    _end_with_the_rank()
    function(*args, **kwargs)


class _Forked:
    """A call in a process of its own, which inherits the snapshot."""

    def __init__(self, request: AsyncRequest) -> None:
        context = multiprocessing.get_context("fork")
        self._process = context.Process(target=_run_forked, args=_call_of(request))
        self._process.start()

    def has_ended(self, blocking: bool) -> bool:
        self._process.join(None if blocking else 0)
        return not self._process.is_alive()

    def check(self) -> None:
        if self._process.exitcode:
            raise death_of_writer()

    def abort(self) -> None:
        self._process.kill()
        self._process.join()


def _start_worker(niceness: int | None, io_class: int | None) -> None:
    _end_with_the_rank()
    os.nice(max((niceness or 0) - os.nice(0), 0))
    if io_class is not None and os.system(f"ionice -c {io_class:d} -p {os.getpid()}"):
        warn_once("the checkpoint worker keeps its I/O priority, because ionice failed.")


class _Worker:
    """The persistent process, which makes its calls in turn."""

    def __init__(self, start_method: str, *priorities: Any) -> None:
        context = multiprocessing.get_context(start_method)
        self.pool = futures.ProcessPoolExecutor(1, context, _start_worker, priorities)
        others = set(multiprocessing.active_children())
        self.pool.submit(_nothing)
        self._processes = set(multiprocessing.active_children()) - others
        # A rank that ends on an exception never closes its worker, yet Python joins it.
        self.close = multiprocessing.util.Finalize(
            None, self.pool.shutdown, exitpriority=_EXIT_PRIORITY
        )

    def is_alive(self) -> bool:
        return any(process.is_alive() for process in self._processes)

    def kill(self) -> None:
        for process in self._processes:
            process.kill()


class _Queued:
    """A call in the persistent process."""

    def __init__(self, request: AsyncRequest, worker: _Worker) -> None:
        function, args, kwargs = _call_of(request)
        args = [SharedSnapshot(value) if isinstance(value, Snapshot) else value for value in args]
        self.abort = worker.kill
        try:
            self._future = worker.pool.submit(function, *args, **kwargs)
        except BrokenProcessPool as error:
            # Raised later, when the other ranks hear of it too.
            self._future = futures.Future()
            self._future.set_exception(error)

    def has_ended(self, blocking: bool) -> bool:
        return bool(futures.wait([self._future], None if blocking else 0).done)

    def check(self) -> None:
        if isinstance(self._future.exception(), BrokenProcessPool):
            raise death_of_writer()
        self._future.result()


class AsyncCallsQueue:
    """Every rank schedules the same requests, and finalizes them in that order."""

    _worker: ClassVar[_Worker | None] = None
    _worker_settings: ClassVar[tuple[Any, ...]] = ("spawn", 10, None)

    def __init__(self, persistent: bool = False, cpu_shm_mode: bool = False) -> None:
        self._persistent = persistent
        self._calls: deque[tuple[int, _Forked | _Queued, list[Callable[[], Any]]]] = deque()
        self._scheduled = 0

    @classmethod
    def warmup_persistent_caller(
        cls,
        rank: int,
        mp_mode: str = "spawn",
        cpu_priority: int = 10,
        io_priority: int | None = None,
        cpu_shm_mode: bool = False,
    ) -> None:
        AsyncCallsQueue._worker_settings = mp_mode, cpu_priority, io_priority
        cls._live_worker()

    @staticmethod
    def _live_worker() -> _Worker:
        if not (AsyncCallsQueue._worker and AsyncCallsQueue._worker.is_alive()):
            AsyncCallsQueue._worker = _Worker(*AsyncCallsQueue._worker_settings)
        return AsyncCallsQueue._worker

    def schedule_async_request(self, async_request: AsyncRequest) -> int:
        call: _Forked | _Queued
        if self._persistent:
            call = _Queued(async_request, self._live_worker())
        else:
            call = _Forked(async_request)
        self._calls.append((self._scheduled, call, async_request.finalize_fns))
        self._scheduled += 1
        return self._scheduled - 1

    def maybe_finalize_async_calls(
        self, blocking: bool = False, no_dist: bool = False
    ) -> list[int]:
        """Finalize the calls that have ended on every rank, and return their numbers."""
        finalized = []
        while self._calls and self._first_has_ended(blocking, no_dist):
            number, call, finalize_fns = self._calls.popleft()
            if no_dist:
                call.check()
            else:
                with failing_together():
                    call.check()
            for finalize in finalize_fns:
                finalize()
            finalized.append(number)
        return finalized

    def _first_has_ended(self, blocking: bool, no_dist: bool) -> bool:
        ended = self._calls[0][1].has_ended(blocking)
        return ended if no_dist else _on_every_rank(ended)

    def get_num_unfinalized_calls(self) -> int:
        return len(self._calls)

    def close(self, abort: bool = False) -> None:
        while abort and self._calls:
            self._calls.popleft()[1].abort()
        self.maybe_finalize_async_calls(blocking=True)
        if self._persistent and (worker := AsyncCallsQueue._worker):
            AsyncCallsQueue._worker = None
            worker.close()


def _on_every_rank(holds: bool) -> bool:
    exceptions = torch.tensor([int(not holds)], dtype=torch.int, device=collective_device(None))  # type: ignore[arg-type]
    dist.all_reduce(exceptions)
    return not exceptions.item()
