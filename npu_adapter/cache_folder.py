"""Per-user folders for cached code. Whatever lies in one gets executed, so trust comes first."""

from __future__ import annotations

import contextlib
import os
import stat
from pathlib import Path

from npu_adapter.log import warn_once

VARIABLE = "NPU_ADAPTER_CACHE"


def cache_folder(name: str) -> Path | None:
    """Return a folder that only this user can change, or None. It may be read-only."""
    for root in _roots():
        folder = Path(os.path.realpath(root / name))
        with contextlib.suppress(OSError):
            _make_private(folder)
        if not folder.is_dir():
            continue
        exposed = _first_exposed(folder)
        if exposed is None:
            return folder
        warn_once(
            f"not using the cache in {folder}: another user can write to {exposed}. "
            f"Run chmod go-w on it, or set {VARIABLE} to a folder of your own."
        )
    return None


def _roots() -> list[Path]:
    if chosen := os.environ.get(VARIABLE, "").strip():
        return [Path(os.path.expanduser(chosen))]
    home = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")
    temporary = os.environ.get("TMPDIR") or "/tmp"
    return [Path(home, "npu_adapter"), Path(temporary, f"npu_adapter-{os.geteuid()}")]


def _make_private(folder: Path) -> None:
    # mkdir(parents=True) would leave the parents to the umask, which may let the group write.
    if not folder.is_dir():
        _make_private(folder.parent)
        folder.mkdir(mode=0o700, exist_ok=True)


def _first_exposed(folder: Path) -> Path | None:
    """Find where another user could plant a file, or swap a folder on the way to it."""
    for path in (folder, *folder.parents):
        info = path.stat()
        if info.st_uid not in (0, os.geteuid()):
            return path
        # In a sticky parent such as /tmp, others can add entries but not replace ours.
        protected = path != folder and info.st_mode & stat.S_ISVTX
        if info.st_mode & (stat.S_IWGRP | stat.S_IWOTH) and not protected:
            return path
    return None
