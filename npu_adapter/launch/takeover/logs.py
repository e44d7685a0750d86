"""Keeps the logs of real runs, which a shell empties for ``> LOG`` before it starts the launcher.

Only the shell knows a log's name, and nobody knows yet that the command is a launcher. So
``keep.c`` copies each file that a shell empties, and those that turn out to be logs are put back.
"""

from __future__ import annotations

import contextlib
import os
import shutil
import signal
import stat
import sys
from collections.abc import Iterator
from pathlib import Path

from npu_adapter.emulator.build import BuildError, compiler
from npu_adapter.launch import process

_SHOWN_BYTES = 4000


class Logs:
    """`library` is for LD_PRELOAD."""

    def __init__(self, folder: Path, library: str) -> None:
        self.library, self._kept, self._rewritten = library, folder / "kept", set[Path]()

    def leave_finished_files(self) -> None:
        """At the launcher. A file that nobody is still writing is the script's own result."""
        self._rewritten = self._copies().keys() - _open_for_writing()

    def put_back(self) -> None:
        for path, copy in self._copies().items():
            if path not in self._rewritten and path.is_file():
                _restore(path, copy)

    def _copies(self) -> dict[Path, Path]:
        copies = filter(Path.is_file, self._kept.rglob("*"))
        return {"/" / copy.relative_to(self._kept): copy for copy in copies}


@contextlib.contextmanager
def kept_in(folder: Path) -> Iterator[Logs]:
    """The script must have ended before this does."""
    with contextlib.ExitStack() as stack:
        stack.callback(os.close, descriptor := os.open(folder, os.O_RDONLY))
        # LD_PRELOAD cannot hold a path with spaces.
        alias = f"{os.path.realpath('/proc/self')}/fd/{descriptor}"
        command = [*compiler(), "-x", "c", "-shared", "-fPIC", f'-DKEPT="{alias}/kept"']
        command += [str(Path(__file__).with_name("keep.c")), "-o", str(folder / "keep.so")]
        if process.call([*command, "-Wl,--as-needed"], os.environ):
            raise BuildError("the guard of the script's logs did not compile. Name g++ in CXX.")
        logs = Logs(folder, f"{alias}/keep.so")
        for number in signal.SIGTERM, signal.SIGHUP:
            if signal.getsignal(number) == signal.SIG_DFL:
                signal.signal(number, lambda number, frame: sys.exit(128 + number))
                stack.callback(signal.signal, number, signal.SIG_DFL)
        stack.callback(logs.put_back)
        yield logs


def _open_for_writing() -> set[Path]:
    found = set()
    for pid in filter(str.isdecimal, os.listdir("/proc")):
        with contextlib.suppress(OSError):  # It has ended, or is another user's.
            for link in Path("/proc", pid, "fd").iterdir():
                with contextlib.suppress(OSError):
                    if link.lstat().st_mode & stat.S_IWUSR:
                        found.add(link.readlink())
    return found


def _restore(path: Path, copy: Path) -> None:
    """In place, since a run may still be writing to it. What the script wrote there is shown."""
    with path.open("r+b") as log, copy.open("rb") as old:
        # Such a run has gone on at its own offset, and left a hole before it.
        has_grown = os.pread(log.fileno(), 1, copy.stat().st_size - 1) == b"\0"
        start = 0 if has_grown else max(path.stat().st_size - _SHOWN_BYTES, 0)
        written = os.pread(log.fileno(), _SHOWN_BYTES, start).partition(b"\0")[0]
        shutil.copyfileobj(old, log)
        if not has_grown:
            log.truncate()
            with contextlib.suppress(PermissionError):  # Only its owner may date a file.
                os.utime(path, ns=(copy.stat().st_atime_ns, copy.stat().st_mtime_ns))
    print(written.decode(errors="replace"), end="", file=sys.stderr)
