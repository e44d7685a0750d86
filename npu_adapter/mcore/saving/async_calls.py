"""Runs the saves of Megatron's own queue, up to 0.19, in the adapter's persistent worker."""

from __future__ import annotations

from typing import Any

from npu_adapter.checkpoint import AsyncCallsQueue
from npu_adapter.log import logger


class PersistentAsyncCaller(AsyncCallsQueue):
    """In place of Megatron's class of this name. Megatron's queue finalizes the calls itself."""

    _get_process = AsyncCallsQueue.warmup_persistent_caller

    def __init__(self) -> None:
        super().__init__(persistent=True)

    def schedule_async_call(self, async_req: Any) -> None:
        self.schedule_async_request(async_req)

    def is_current_async_call_done(self, blocking: bool = False, no_dist: bool = False) -> bool:
        if not self._calls:
            return True
        if has_ended := self._first_has_ended(blocking, no_dist):
            try:
                self._calls.popleft()[1].check()
            except Exception as error:  # Finalizing finds no report, and fails the save.
                logger.error("%s", error)
        return has_ended
