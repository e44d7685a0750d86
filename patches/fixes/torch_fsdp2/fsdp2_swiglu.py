"""Reads in true order the SwiGLU weights that Megatron up to 0.18 saved shuffled under FSDP2.

Each rank holds two pieces that follow each other, and called them gate and up. So a shuffled
tensor shows in who wrote it: the first pieces of gate and of up are in the files of one rank.
"""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Callable
from typing import Any

from torch.distributed.checkpoint.metadata import MetadataIndex

# With singleton_local_shards, gate and up are two tensors that end in _w and _v.
_FIRST_LINEAR = re.compile(r"(.*)linear_fc1\.(weight|bias)(_w)?")
_WRITER = re.compile(r"__(\d+)_\d+\.distcp$")


def set_up_reader(
    original: Callable[..., None], self: Any, metadata: Any, *args: Any, **kwargs: Any
) -> None:
    original(self, metadata, *args, **kwargs)
    entries = metadata.state_dict_metadata
    moved: dict[MetadataIndex, Any] = {}
    for key in entries:
        match = _FIRST_LINEAR.fullmatch(key)
        second = match and getattr(entries.get(f"{match[1]}linear_fc2.weight"), "chunks", None)
        if not match or not second or len(second[0].offsets) < 2:
            continue
        # FSDP2 cuts the second linear's rows, and tensor parallelism its columns.
        ranks, tp = (len({chunk.offsets[axis] for chunk in second}) for axis in (-2, -1))
        if ranks > 1:
            keys = [key, f"{key[:-2]}_v"] if match[3] else [key]
            for pieces in _matrices(entries, keys, -2 if match[2] == "weight" else -1):
                moved |= _true_places(self.storage_data, pieces, ranks, tp)
    if moved:
        self.storage_data = {**self.storage_data, **moved}


def _matrices(entries: Any, keys: list[str], row_axis: int) -> list[list[MetadataIndex]]:
    """For each layer, its pieces from the gate's first row to the up's last.

    None if the columns are cut: 2D tensor parallelism cuts the second linear's rows too.
    """
    found = defaultdict(list)
    for key in keys:
        for offsets in sorted(tuple(c.offsets) for c in getattr(entries.get(key), "chunks", ())):
            if row_axis == -2 and offsets[-1]:
                return []
            found[offsets[:row_axis]].append(MetadataIndex(key, offsets))
    return list(found.values())


def _true_places(stored: Any, pieces: list[MetadataIndex], ranks: int, tp: int) -> dict[Any, Any]:
    half = ranks * tp
    if len(pieces) != 2 * half:
        return {}
    gate, next_gate, up = (_WRITER.findall(stored[pieces[i]].relative_path) for i in (0, 1, half))
    if gate != up or gate == next_gate:
        return {}
    places = {}
    for index, piece in enumerate(pieces):
        called_up, (tp_rank, rank) = index // half, divmod(index % half, ranks)
        is_up, place = divmod(2 * rank + called_up, ranks)
        places[pieces[is_up * half + tp_rank * ranks + place]] = stored[piece]
    return places
