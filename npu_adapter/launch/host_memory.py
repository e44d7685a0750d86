"""A dry run keeps every rank's device in host memory. This tells when they do not fit."""

from __future__ import annotations

import contextlib
from collections.abc import Iterable
from pathlib import Path

import psutil

# What a process holds of its own once torch is loaded, before Megatron and any tensor.
_BYTES_OF_AN_IDLE_RANK = 150 * 2**20
_RESERVE = 512 * 2**20
_CGROUP = Path("/sys/fs/cgroup")
_FIX = "Use fewer ranks, or shrink the layers, the hidden size or the batch"


def why_ranks_cannot_start(ranks: int) -> str | None:
    needed, free = ranks * _BYTES_OF_AN_IDLE_RANK, available()
    if needed <= free:
        return None
    return (
        f"{ranks} ranks need at least {needed / 2**30:.1f} GiB of host memory, and "
        f"{free / 2**30:.1f} GiB is available. Use fewer ranks."
    )


def why_job_must_stop(pids: Iterable[int]) -> str | None:
    """Stop before the kernel ends some process, perhaps another's, without a word."""
    if (free := available()) > _RESERVE:
        return None
    held = sum(m.rss - m.shared for m in (psutil.Process(pid).memory_info() for pid in pids))
    if held < 4 * _RESERVE:
        return None
    return (
        f"the job does not fit in host memory: its ranks hold {held / 2**30:.1f} GiB, and "
        f"{free / 2**30:.1f} GiB is left. {_FIX}"
    )


def available() -> int:
    """The host's free memory, or the container's if that is less."""
    free = psutil.virtual_memory().available
    with contextlib.suppress(OSError, ValueError):  # No cgroup, or no limit.
        limit = int((_CGROUP / "memory.max").read_text())
        used = dict(map(str.split, (_CGROUP / "memory.stat").read_text().splitlines()))
        free = min(free, limit - int(used.get("anon", 0)))
    return free
