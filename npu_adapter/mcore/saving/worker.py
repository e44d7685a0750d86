"""Megatron's persistent checkpoint worker: neither it nor its rank may wait for a dead other."""

from __future__ import annotations

import multiprocessing
import multiprocessing.util
import os
import threading
from collections.abc import Callable
from queue import Empty
from typing import Any

from npu_adapter.log import warn_once
from npu_adapter.mcore.saving.staging import SharedSnapshot, Snapshot

Method = Callable[..., Any]

_POLL_SECONDS = 0.05
# Before multiprocessing closes its queues, which it does at priority 10.
EXIT_PRIORITY = 20


class Loop:
    """The worker's main function. Unpickling it imports the adapter, whatever the script does."""

    def __init__(self, original: Method) -> None:
        self.__wrapped__ = original

    def __reduce__(self) -> tuple[Any, ...]:
        return _find_loop, ()

    def __call__(self, *args: Any, **kwargs: Any) -> None:
        end_with_the_rank()
        self.__wrapped__(*args, **kwargs)


def _find_loop() -> Any:
    from megatron.core.dist_checkpointing.strategies.async_utils import PersistentAsyncCaller

    return PersistentAsyncCaller.async_loop


def end_with_the_rank() -> None:
    if rank := multiprocessing.parent_process():
        threading.Thread(target=_end_with, args=(rank,), daemon=True).start()


def _end_with(rank: Any) -> None:
    rank.join()
    os._exit(1)


def _queue(caller: Any, name: str) -> Any:
    # From 0.17 the queues belong to the class.
    return getattr(caller, name, None) or getattr(caller, f"_persistent_{name}")


def _dismiss(process: Any, requests: Any) -> None:
    if process.is_alive():
        requests.put("DONE")
    # Nobody may be left to read what is still queued.
    requests.cancel_join_thread()


def schedule_async_call(original: Method, self: Any, async_req: Any) -> None:
    args = list(async_req.async_fn_args)
    if async_req.preload_fn is not None:
        # Somebody else's request, whose device tensors would be sent to the worker.
        args[1] = async_req.preload_fn()
    args = [SharedSnapshot(value) if isinstance(value, Snapshot) else value for value in args]
    before = self.process
    original(self, async_req._replace(async_fn_args=args, preload_fn=None))
    if self.process is not before:
        # A rank that ends on an exception never closes its worker, yet Python joins it.
        worker = self.process, _queue(self, "queue")
        multiprocessing.util.Finalize(None, _dismiss, worker, exitpriority=EXIT_PRIORITY)


def is_current_async_call_done(
    original: Method, self: Any, blocking: bool = False, no_dist: bool = False
) -> bool:
    while self.process and self.cur_item is None:
        was_alive = self.process.is_alive()
        try:
            self.cur_item = _queue(self, "comp_q").get(blocking, _POLL_SECONDS)
        except Empty:
            if not was_alive:
                # Done, as far as waiting goes. Finalising finds no report, and fails on all ranks.
                warn_once(f"the checkpoint worker ended with exit code {self.process.exitcode}.")
                self.cur_item = -1
            if not blocking:
                break
    return original(self, blocking, no_dist)


def close(original: Method, self: Any, *args: Any, **kwargs: Any) -> None:
    if not self.process:
        return None
    if self.process.is_alive():
        return original(self, *args, **kwargs)
    self.process = None
    if hasattr(self, "_persistent_process"):
        type(self)._persistent_process = None
    else:
        # New queues, for a next worker that must not find this one's requests.
        self.__init__()
    return None
