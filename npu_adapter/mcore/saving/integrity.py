"""Finds damaged bytes in a checkpoint's files.

Whatever ``torch.save`` writes is a zip archive with a CRC for each record, which ``torch.load``
never looks at. A ``.distcp`` file is a row of such archives. Only ``.metadata`` has no checksum, so
it gets one behind its pickle, where no reader looks.
"""

from __future__ import annotations

import io
import os
import zipfile
import zlib
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple

import torch

from npu_adapter.errors import CheckpointError

OF_ANOTHER_SAVE = "is of another save"

_PIECE_BYTES = 2**20
_THREADS = 4
# Below this, threads only contend for the interpreter.
_THREAD_WORTHY_BYTES = 2**20
# How torch.save began its files before it wrote archives.
_PLAIN_PICKLE = b"\x80\x02\x8a\x0a"
_SEAL = b"\ncrc32:"
_SEAL_BYTES = len(_SEAL) + 8


class Archive(NamedTuple):
    """The bytes of one ``torch.save``."""

    path: str
    offset: int
    length: int
    holds: str = "it"
    #: The checksum that its index gives for it, or 0.
    checksum: int = 0


def damaged(path: Any, fault: str) -> CheckpointError:
    return CheckpointError(
        f"{path} {fault}. Copy the checkpoint again, or resume from an earlier one."
    )


def check_file(path: Any) -> None:
    """Check a file that is one ``torch.save``."""
    if fault := fault_of_file(path):
        raise damaged(path, fault)


def fault_of_file(path: Any) -> str | None:
    if not os.path.isfile(path):
        return "is missing"
    fault = _fault_of(Archive(os.fspath(path), 0, os.path.getsize(path)))
    return fault and f"is truncated or damaged ({fault})"


def check_archives(archives: Iterable[Archive]) -> None:
    ordered = sorted(set(archives))
    ends: dict[str, int] = {}
    for archive in ordered:
        ends[archive.path] = max(ends.get(archive.path, 0), archive.offset + archive.length)
    for path, end in ends.items():
        if not os.path.isfile(path):
            raise damaged(path, "is missing")
        if (size := os.path.getsize(path)) < end:
            raise damaged(path, f"is truncated: it has {size} bytes and needs at least {end}")
    with ThreadPoolExecutor(_THREADS) as pool:
        large = {a: pool.submit(_fault_of, a) for a in ordered if a.length >= _THREAD_WORTHY_BYTES}
        for archive in ordered:
            if fault := large[archive].result() if archive in large else _fault_of(archive):
                pool.shutdown(cancel_futures=True)
                where = f"where .metadata places {archive.holds}, from byte {archive.offset}"
                if fault == OF_ANOTHER_SAVE:
                    raise damaged(archive.path, f"{fault} than .metadata ({archive.holds} differs)")
                raise damaged(archive.path, f"is damaged {where} ({fault})")


def _fault_of(archive: Archive) -> str | None:
    with open(archive.path, "rb", buffering=0) as file:
        window: Any = _Window(file.fileno(), archive.offset, archive.length)
        if archive.length < _THREAD_WORTHY_BYTES:
            window = io.BytesIO(window.read())
        try:
            if window.read(len(_PLAIN_PICKLE)) != _PLAIN_PICKLE:
                records = _read_through(window)
                if archive.checksum not in (0, _checksum(records)):
                    return OF_ANOTHER_SAVE
        except Exception as error:  # Damage can trip a parser in any way.
            return str(error).partition(". ")[0] or type(error).__name__
    return None


def checksum_of(descriptor: int, offset: int, length: int) -> int:
    """The checksum of an archive's own checksums, or 0 if it is none. No data is read."""
    window: Any = _Window(descriptor, offset, length)
    try:
        with zipfile.ZipFile(window) as archive:
            return _checksum(archive.infolist())
    except Exception:  # Other bytes can trip the parser in any way.
        return 0


def _checksum(records: list[zipfile.ZipInfo]) -> int:
    return zlib.crc32(b"".join(b"%08x" % record.CRC for record in records))


def _read_through(window: Any) -> list[zipfile.ZipInfo]:
    with zipfile.ZipFile(window) as archive:
        records = archive.infolist()
        for record in records:
            # Python overlooks these. Torch would take the record for a folder, and skip its data.
            is_plain = not record.external_attr and not record.volume
            if not is_plain or record.compress_size != record.file_size:
                raise zipfile.BadZipFile(f"bad directory entry for {record.filename}")
        # All are zero after torch.serialization.set_crc32_options(False).
        for record in records if any(record.CRC for record in records) else ():
            with archive.open(record) as stream:
                while stream.read(_PIECE_BYTES):
                    pass
    # Torch reads some fields of the directory that Python does not.
    window.seek(0)
    if len(torch.PyTorchFileReader(window).get_all_records()) != len(records):
        raise zipfile.BadZipFile("bad count of records")
    return records


class _Window(io.RawIOBase):
    """A part of a file, as a file."""

    def __init__(self, descriptor: int, start: int, length: int) -> None:
        self._descriptor, self._start, self._length, self._position = descriptor, start, length, 0

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        self._position = max(offset + (0, self._position, self._length)[whence], 0)
        return self._position

    def read(self, size: int = -1) -> bytes:
        left = max(self._length - self._position, 0)
        size = left if size < 0 else min(size, left)
        data = os.pread(self._descriptor, size, self._start + self._position)
        self._position += len(data)
        return data

    def readinto(self, buffer: Any) -> int:
        data = self.read(len(buffer))
        buffer[: len(data)] = data
        return len(data)


def _seal_of(content: bytes) -> bytes:
    return _SEAL + b"%08x" % zlib.crc32(content)


def seal(path: str, note: bytes = b"") -> None:
    """Append a note to a pickle, and a checksum of both."""
    with open(path, "r+b") as file:
        file.write(note + _seal_of(file.read() + note))
        file.flush()
        os.fsync(file.fileno())


def check_seal(path: str) -> None:
    """Check a pickle that may have been sealed. One that was not ends in pickle's full stop."""
    with open(path, "rb") as file:
        content = file.read()
    body, tail = content[:-_SEAL_BYTES], content[-_SEAL_BYTES:]
    if tail.startswith(_SEAL):
        if tail != _seal_of(body):
            raise damaged(path, "is damaged (its checksum does not match)")
    elif not tail.endswith(b"."):
        raise damaged(path, "is truncated or damaged")
