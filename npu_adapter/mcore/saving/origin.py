"""Tells a sound file that belongs to another save. Other readers pass over all of these marks.

``.metadata`` lists a checksum for each item and for ``common.pt``. The torch format has no index,
so each of its files names its save in the comment of its zip archive.
"""

from __future__ import annotations

import os
import re
import struct
from collections import defaultdict
from collections.abc import Iterable, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import torch

from npu_adapter.checkpoint.agreement import gather
from npu_adapter.mcore.saving import integrity

_COMMON = "common.pt"
_END_OF_ARCHIVE = b"PK\x05\x06"
_END_BYTES = 22


def record(folder: Any, results: Iterable[Any]) -> None:
    """Add a checksum to the place of each item that this rank has written."""
    places = defaultdict(list)
    for result in results if os.path.isdir(folder) else ():
        if not (recorded(place := result.storage_data) or place.transform_descriptors):
            places[place.relative_path].append(place)
    for name, in_file in places.items():
        with open(os.path.join(folder, name), "rb", buffering=0) as file:
            for place in in_file:
                place.checksum = integrity.checksum_of(file.fileno(), place.offset, place.length)


def recorded(place: Any) -> int:
    return getattr(place, "checksum", 0)


def note_on_common_state(folder: Any) -> bytes:
    if not (path := Path(folder, _COMMON)).is_file():
        return b""
    with path.open("rb", buffering=0) as file:
        return b"\ncommon:%08x" % integrity.checksum_of(file.fileno(), 0, path.stat().st_size)


def check_common_state(folder: Any) -> None:
    noted = re.search(rb"\ncommon:\w{8}(?=\ncrc32:\w{8}$)", _tail(Path(folder, ".metadata")))
    if noted and noted[0] != note_on_common_state(folder):
        integrity.check_seal(os.path.join(folder, ".metadata"))
        fault = f"was edited, or {integrity.OF_ANOTHER_SAVE} than .metadata"
        raise integrity.damaged(Path(folder, _COMMON), fault)


def check_train_state(path: Path, iteration: Any) -> None:
    """This file is written after the index, and a resume goes by it."""
    if isinstance(iteration, int) and path.is_file():
        step = int(torch.load(path, map_location="cpu", weights_only=True).get("step", iteration))
        if step != iteration:
            fault = f"{integrity.OF_ANOTHER_SAVE}: of iteration {step}, not {iteration}"
            raise integrity.damaged(path, fault)


def _tail(path: Path) -> bytes:
    with suppress(FileNotFoundError), path.open("rb") as file:
        file.seek(max(path.stat().st_size - 64, 0))
        return file.read()
    return b""


def stamp(path: Path, save: str, has_every_shard: bool) -> None:
    comment = f"save {save} {'whole' if has_every_shard else 'shard'}".encode()
    # Not every file system can change a file once it is closed.
    with suppress(OSError), path.open("r+b", buffering=0) as file:
        size = os.fstat(file.fileno()).st_size
        end = os.pread(file.fileno(), _END_BYTES, max(size - _END_BYTES, 0))
        if end.startswith(_END_OF_ARCHIVE):
            os.pwrite(file.fileno(), struct.pack("<H", len(comment)) + comment, size - 2)


def check_stamps(files: Sequence[Path], group: Any) -> None:
    """A collective. A shard's files are of one save, and so are shards that were saved together."""
    stamps = ((f, re.search(rb"save (\w{32}) (whole|shard)$", _tail(f))) for f in files)
    ranks = gather([(str(f), s[1], s[2] == b"whole") for f, s in stamps if s], group)
    for together in (*ranks, [entry for own in ranks for entry in own if entry[2]]):
        for file, save, _ in together:
            if save != together[0][1]:
                raise integrity.damaged(file, f"{integrity.OF_ANOTHER_SAVE} than {together[0][0]}")
