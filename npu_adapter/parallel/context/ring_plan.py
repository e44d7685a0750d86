"""Which rows of one rank's queries meet which rows of another's keys, in Megatron's order.

Every block is cut so that each of its queries sees a key, and its window has no negative side.
The kernel's behaviour is documented only for such blocks.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator, Sequence
from itertools import pairwise
from typing import NamedTuple

#: How far a query sees to its left and to its right. None is no limit, so (None, 0) is causal.
Window = tuple[int | None, int | None]


class Document(NamedTuple):
    """One sequence of a packed batch, or the only one. Its padding follows its real tokens."""

    padded: int
    real: int
    parts: tuple[int, ...] = ()
    """Where its parts end, if it was cut as a whole but holds some that do not see each other."""


class Block(NamedTuple):
    """One kernel call: local rows for each document, and a window aligned at the bottom right."""

    queries: tuple[range, ...]
    keys: tuple[range, ...]
    window: Window


class _Chunk(NamedTuple):
    row: int
    positions: range

    def rows(self, start: int, stop: int) -> range:
        shift = self.row - self.positions.start
        return range(start + shift, stop + shift)

    def within(self, start: int, stop: int) -> _Chunk:
        start, stop = max(start, self.positions.start), min(stop, self.positions.stop)
        return _Chunk(self.rows(start, stop).start, range(start, stop))


_Halves = tuple[_Chunk, _Chunk]
_Piece = tuple[range, range, Window]


def plan_step(
    rank: int,
    source: int,
    ranks: int,
    documents: Sequence[Document],
    kv_documents: Sequence[Document],
    window: Window,
) -> list[Block]:
    """Return the calls that `rank` makes while it holds the keys of `source`."""
    calls: dict[tuple[int, Window], list[tuple[range, range]]] = defaultdict(list)
    held = zip(_halves(documents, rank, ranks), _halves(kv_documents, source, ranks), strict=True)
    for queries, keys in held:
        if window in ((None, None), (None, 0)):
            pieces = [_whole_step(queries, keys, source - rank, causal=window[1] == 0)]
        else:
            pieces = [_band(query, key, window) for query in queries for key in keys]
        # Pieces of one document go to different calls, so no call holds a row twice.
        for index, (query_rows, key_rows, band) in enumerate(pieces):
            if query_rows and key_rows:
                calls[index, band].append((query_rows, key_rows))
    return [
        Block(tuple(rows for rows, _ in pairs), tuple(rows for _, rows in pairs), band)
        for (_, band), pairs in calls.items()
    ]


def _halves(documents: Sequence[Document], rank: int, ranks: int) -> Iterator[_Halves]:
    row = 0
    for padded, real, parts in documents:
        size = padded // (2 * ranks)
        early = _Chunk(row, range(rank * size, (rank + 1) * size))
        late = _Chunk(row + size, range(padded - (rank + 1) * size, padded - rank * size))
        for start, stop in pairwise([0, *(parts or [real])]):
            yield early.within(start, stop), late.within(start, stop)
        row += 2 * size


def _whole_step(queries: _Halves, keys: _Halves, source_lead: int, causal: bool) -> _Piece:
    """Without a window a step is one call, and under causality always half of the square."""
    if not causal or source_lead == 0:
        return _real_rows(queries), _real_rows(keys), (None, 0 if causal else None)
    if source_lead < 0:
        return _real_rows(queries), _real_rows(keys[:1]), (None, None)
    return _real_rows(queries[1:]), _real_rows(keys), (None, None)


def _real_rows(chunks: Sequence[_Chunk]) -> range:
    # What is in both chunks covers the end of the early one and the start of the late one.
    first = next((chunk.row for chunk in chunks if chunk.positions), 0)
    return range(first, first + sum(len(chunk.positions) for chunk in chunks))


def _band(query: _Chunk, key: _Chunk, window: Window) -> _Piece:
    queries, keys = query.positions, key.positions
    unlimited = max(queries.start, queries.stop, keys.start, keys.stop)
    left, right = (unlimited if side is None else side for side in window)
    key_start = max(keys.start, queries.start - left)
    key_stop = min(keys.stop, queries.stop + right)
    start, stop = max(queries.start, key_start - right), min(queries.stop, key_stop + left)
    lead = stop - key_stop
    band = (
        left - lead if stop - 1 - key_start > left else None,
        right + lead if key_stop - 1 - start > right else None,
    )
    return query.rows(start, stop), key.rows(key_start, key_stop), band
