"""Ends the process groups in one piece."""

from __future__ import annotations

import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager

import torch.distributed as dist


def shutdown() -> None:
    """Destroy all process groups. A Ctrl-C meanwhile takes effect once they are gone."""
    # No barrier: with a peer dead it would hang, just when Ctrl-C is held back.
    with interrupts_deferred():
        if dist.is_initialized():
            dist.destroy_process_group()


@contextmanager
def interrupts_deferred() -> Iterator[None]:
    previous = signal.getsignal(signal.SIGINT)
    # Python interrupts only its main thread, and cannot put back a handler that C installed.
    if previous is None or threading.current_thread() is not threading.main_thread():
        yield
        return
    interrupts = []
    signal.signal(signal.SIGINT, lambda number, _: interrupts.append(number))
    try:
        yield
    finally:
        signal.signal(signal.SIGINT, previous)
        if interrupts:
            signal.raise_signal(signal.SIGINT)
