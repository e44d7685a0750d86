"""What a kill at each file operation of a save would leave, without a process for each."""

import hashlib
import itertools
import os
import shutil
import sys
import threading
from contextlib import contextmanager, suppress
from pathlib import Path

import torch
import torch.distributed as dist

_CHANGES = {"os.rename", "os.remove", "os.rmdir", "os.mkdir", "os.truncate", "os.link"}
# Another rank may rename its own file in the middle of a copy.
_OTHERS_UNFINISHED = shutil.ignore_patterns("*.rank[1-9]*")


class _Camera:
    def __init__(self, folder, album):
        self.folder, self.album, self.is_on = folder, album, True
        self._numbers, self._own = itertools.count(), threading.local()

    def before(self, emptied=None):
        """Copy the folder. A file that is about to be opened for writing is then empty."""
        if not self.is_on or getattr(self._own, "is_busy", False):
            return
        self._own.is_busy = True
        self._copy()
        if emptied and Path(emptied).is_relative_to(self.folder):
            with suppress(FileNotFoundError):
                (self._copy() / Path(emptied).relative_to(self.folder)).write_bytes(b"")
        self._own.is_busy = False

    def _copy(self):
        # A forked writer has the camera too.
        copy = self.album / f"{os.getpid()}-{next(self._numbers)}"
        return shutil.copytree(self.folder, copy, ignore=_OTHERS_UNFINISHED)

    def audit(self, event, arguments):
        if event in _CHANGES:
            self.before()
        elif event == "open" and arguments[2] & (os.O_WRONLY | os.O_RDWR):
            is_emptied = arguments[2] & os.O_TRUNC and not isinstance(arguments[0], int)
            self.before(arguments[0] if is_emptied else None)


@contextmanager
def killed_at_each_operation(folder, album):
    """Yield a list. After the block it holds each distinct state of `folder`, as a copy.

    The first rank takes them, since it alone makes a save take effect.
    """
    states, camera, save = [], _Camera(folder, album), torch.save

    def watched_save(value, file, *args, **kwargs):
        # It opens a path in C++, which raises no audit event.
        if isinstance(file, str | Path):
            camera.before(file)
        return save(value, file, *args, **kwargs)

    if dist.get_rank() == 0:
        album.mkdir()
        sys.addaudithook(camera.audit)
        torch.save = watched_save
    yield states
    if dist.get_rank() == 0:
        camera.before()
    camera.is_on, torch.save = False, save
    dist.barrier()
    states += {_contents(copy): copy for copy in sorted(album.iterdir())}.values()
    dist.barrier()


def _contents(folder):
    return tuple(
        (str(path.relative_to(folder)), path.is_file() and hashlib.sha1(path.read_bytes()).digest())
        for path in sorted(folder.rglob("*"))
    )
