"""HCCL's own time limits, which no group's timeout changes, and what a failure does."""

from __future__ import annotations

import functools
import os
from datetime import timedelta
from typing import NamedTuple

from npu_adapter.emulator.operators.definition import require


class WatchdogExit(BaseException):
    """On a card a watchdog ends the process here, so ``except Exception`` must not catch it."""


class Limits(NamedTuple):
    link: timedelta
    """For ranks to meet, at a group's first collective."""
    collective: timedelta


@functools.cache  # HCCL reads its variables once in a process.
def limits() -> Limits:
    link = int(os.environ.get("HCCL_CONNECT_TIMEOUT", 120))
    require(120 <= link <= 7200, f"HCCL_CONNECT_TIMEOUT must be from 120 to 7200, not {link}")
    collective = float(os.environ.get("HCCL_EXEC_TIMEOUT", 1836)) or 2**31
    return Limits(timedelta(seconds=link + 20), timedelta(seconds=collective))


def waits_block() -> bool:
    """Whether a group that is made now raises its failures in the thread that waits."""
    names = ["HCCL_BLOCKING_WAIT", "TORCH_HCCL_BLOCKING_WAIT"]
    return any(os.environ.get(name) == "1" for name in names)
