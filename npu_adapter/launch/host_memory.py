"""A dry run keeps every rank's device in host memory. This tells when they do not fit."""

from __future__ import annotations

import contextlib
import re
from collections.abc import Iterable
from pathlib import Path

from npu_adapter.cli.output import format_bytes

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
        f"{ranks} ranks need at least {format_bytes(needed)} of host memory, and "
        f"{format_bytes(free)} is available. Use fewer ranks."
    )


def why_job_must_stop(pids: Iterable[int]) -> str | None:
    """Stop before the kernel ends some process, perhaps another's, without a word."""
    if (free := available()) > _RESERVE:
        return None
    held = sum(_field(Path(f"/proc/{pid}/status"), "RssAnon") for pid in pids)
    if held < 4 * _RESERVE:
        return None
    return (
        f"the job does not fit in host memory: its ranks hold {format_bytes(held)}, and "
        f"{format_bytes(free)} is left. {_FIX}"
    )


def available() -> int:
    """The host's free memory, or the container's if that is less."""
    free = _field(Path("/proc/meminfo"), "MemAvailable")
    with contextlib.suppress(OSError, ValueError):  # No cgroup, or no limit.
        limit = int((_CGROUP / "memory.max").read_text())
        free = min(free, limit - _field(_CGROUP / "memory.stat", "anon"))
    return free


def _field(path: Path, name: str) -> int:
    found = re.search(rf"^{name}:?\s+(\d+)( kB)?", path.read_text(), re.MULTILINE)
    return int(found[1]) * (1024 if found[2] else 1) if found else 0
