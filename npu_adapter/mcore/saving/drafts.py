"""Replaces the files of a checkpoint so that a job may be killed at any instant.

A save writes into ``.draft-*/new`` inside the checkpoint's folder. A folder beside that tells by
its name how far the save has come:

    writing     The old checkpoint stands.
    overtaken   A save that began later has ended, and this one will be dropped.
    leaving     The new checkpoint is whole, and wins. The old files are moving to ``old``.
    left        The new files are moving up.

Any process can carry on from the last two, and several at once: each step is a rename whose source
or destination is gone once its time has passed. The folder never holds old and new files together.
"""

from __future__ import annotations

import errno
import fcntl
import os
import shutil
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import IO, Any

from npu_adapter.checkpoint.agreement import failing_together, on_first_rank
from npu_adapter.errors import CheckpointError
from npu_adapter.mcore.saving import origin

# A folder loads only while it has these, so they leave first and arrive last.
_INDEX = ("metadata.json", ".metadata")
_SHARD = "model_optim_rng.pt"
_DRAFT = ".draft-"
_REPLACED = "replaced-"


class Draft:
    """One save. Making and finishing it are collectives."""

    def __init__(self, folder: Any, has_every_shard: bool = False) -> None:
        self.folder = Path(os.path.abspath(folder))
        self._has_every_shard = has_every_shard
        self._earlier: list[Path] = []
        self._lock: IO[bytes] | None = None
        self._is_decided = self._has_won = False
        self.name = on_first_rank(self._begin)
        self._root = self.folder / f"{_DRAFT}{self.name}"
        self.path = self._root / "new"
        # On every rank, since each node may have a disk of its own.
        with failing_together():
            for part in (self.path, self._root / "old", self._root / "writing"):
                part.mkdir(parents=True, exist_ok=True)

    def _begin(self) -> str:
        recover(self.folder)
        for root in self.folder.glob(f"{_DRAFT}*"):
            if _is_locked(root):
                self._earlier.append(root)
            else:
                _rename(root / "writing", root / "overtaken")
                _carry_on(root)
                shutil.rmtree(root, ignore_errors=True)
        name = uuid.uuid4().hex
        (root := self.folder / f"{_DRAFT}{name}").mkdir(parents=True)
        self._lock = (root / "lock").open("wb")
        with suppress(OSError):
            fcntl.flock(self._lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        return name

    def is_open(self) -> bool:
        return not self._is_decided and self.path.is_dir() and not any(self._root.glob("le*"))

    def commit(self) -> bool:
        """On the first rank, once all have written. False if a later save has taken its place."""
        if self._is_decided:
            return self._has_won
        recover(self.folder)
        # Shards of the torch format add to each other. An index speaks for the whole folder.
        earlier = self._earlier if (self.path / ".metadata").exists() else []
        self._has_won = self._declare_whole()
        if self._has_won:
            for root in earlier:
                _rename(root / "writing", root / "overtaken")
        elif not (self._root / "overtaken").exists():
            raise CheckpointError(
                f"{self._root} was removed while this save was writing there. Save again, and to "
                "a folder that no other job saves to."
            )
        self._is_decided = True
        self.release()
        _carry_on(self._root)
        return self._has_won

    def _declare_whole(self) -> bool:
        for name in _files(self.path):
            if name.startswith("mp_rank_") and name.endswith(".pt"):
                origin.stamp(self.path / name, self.name, self._has_every_shard)
            # The old files are about to go, and torch.save leaves the new ones in the page cache.
            with suppress(FileNotFoundError), open(self.path / name, "rb") as file:
                os.fsync(file.fileno())
        return _rename(self._root / "writing", self._root / "leaving")

    def finish(self) -> None:
        has_won = on_first_rank(self.commit)
        with failing_together():
            # Only a node with a disk of its own still has a draft.
            if has_won:
                self._declare_whole()
                _carry_on(self._root)
            else:
                shutil.rmtree(self._root, ignore_errors=True)

    def release(self) -> None:
        """Let the next save to this folder remove what this one leaves."""
        if self._lock:
            self._lock.close()


def is_draft(folder: Any) -> bool:
    return Path(folder).parent.name.startswith(_DRAFT)


def recover(folder: Any) -> None:
    """Move up a checkpoint that was whole when its job was killed."""
    for root in Path(folder).glob(f"{_DRAFT}*"):
        _carry_on(root)
    _recover_from_earlier_versions(Path(folder))


def _carry_on(root: Path) -> None:
    with _naming(root / "new", root.parent):
        if (root / "leaving").exists():
            _take_out_the_old(root)
            _rename(root / "leaving", root / "left")
        if (root / "left").exists():
            _shut(root / "old", root / "left")
            _move_up(root / "new", root.parent)
            shutil.rmtree(root, ignore_errors=True)


@contextmanager
def _naming(draft: Path, folder: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise CheckpointError(
            f"The checkpoint in {folder} is whole, but some of its files are still in {draft} and "
            f"cannot be moved up ({error}). Load it once with write access, or load a copy."
        ) from error


def _take_out_the_old(root: Path) -> None:
    folder, old, names = root.parent, root / "old", _files(root / "new")
    kept = old / root.name.replace(_DRAFT, _REPLACED)
    for entry in _would_win(folder, names):
        with suppress(FileNotFoundError):
            kept.mkdir(exist_ok=True)
        _rename(entry, kept / entry.name)
    for name in reversed(names):
        _rename(folder / name, old / name.replace("/", "%"))
    _rename(kept, folder / kept.name)


def _shut(old: Path, aside: Path) -> None:
    """A slower process may be about to take out a file whose name will soon be a new one's. Its
    rename can follow a folder that was renamed, and fails only on one that was removed."""
    with suppress(FileNotFoundError):
        for entry in old.iterdir():
            _rename(entry, aside / entry.name)
        old.rmdir()


def _would_win(folder: Path, names: list[str]) -> list[Path]:
    """What a save in another format has left, and Megatron would read in place of the new files."""
    if ".metadata" in names:
        shards = [file.parent for file in folder.glob(f"mp_rank_*/{_SHARD}")]
        index = ["metadata.json", "common.pt", "integrity.json"]
    else:
        shards, index = [], ["metadata.json"] if any(n.endswith(_SHARD) for n in names) else []
    entries = (folder / name for name in index if name not in names)
    return [*filter(Path.exists, entries), *shards]


def _files(folder: Path) -> list[str]:
    """Relative names, in the order of their arrival."""
    found = (Path(parent, name) for parent, _, names in os.walk(folder) for name in names)
    names = sorted(str(file.relative_to(folder)) for file in found)
    return [*(n for n in names if n not in _INDEX), *(n for n in _INDEX[::-1] if n in names)]


def _move_up(source: Path, folder: Path) -> None:
    for name in _files(source):
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        _rename(source / name, folder / name)


def _rename(source: Path, destination: Path) -> bool:
    """False if there is nothing to do, or another process has done it."""
    try:
        source.rename(destination)
    except FileNotFoundError:
        return False
    except OSError as error:
        if error.errno == errno.ESTALE:
            return False
        if error.errno != errno.EXDEV:
            raise
        # A shard's folder may be a link to another disk.
        with suppress(FileNotFoundError):
            shutil.move(source, destination)
    return True


def _is_locked(root: Path) -> bool:
    """Whether its save still runs. Where the file system has no locks, it may."""
    try:
        with open(root / "lock", "r+b") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except OSError as error:
        return not isinstance(error, FileNotFoundError)
    return False


def _recover_from_earlier_versions(folder: Path) -> None:
    """They removed the old files, and then moved up those of ``.saving-*``, the index last."""
    whole = [i.parent for i in folder.glob(".saving-*/metadata.json") if i.stat().st_size]
    later = ["metadata.json", f"{_REPLACED}*", f"{_DRAFT}*/le*"]
    if len(whole) == 1 and not any(any(folder.glob(pattern)) for pattern in later):
        with _naming(whole[0], folder):
            _move_up(whole[0], folder)
