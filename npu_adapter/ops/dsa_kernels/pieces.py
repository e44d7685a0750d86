"""Which keys each query may see, and how the queries are cut into launches."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator, Sequence
from itertools import pairwise
from typing import NamedTuple

import torch
from torch import Tensor

from npu_adapter.ops.device_cache import device_cache
from npu_adapter.ops.rows import Rows

#: Those of the sparse loss, which are the narrowest. They also bound the copies for a launch.
MOST_ROWS, MOST_RUNS = 8192, 256
# Runs that share keys get a copy each.
_MOST_JOINED_KEYS = 32768


class Run(NamedTuple):
    """Adjacent queries. The last sees all of `keys`, and each earlier one a key less."""

    rows: range
    keys: range

    def part(self, start: int, stop: int) -> Run:
        rows = self.rows[start:stop]
        return Run(rows, self.keys[: len(self.keys) - (self.rows.stop - rows.stop)])

    def moved(self, rows: int, keys: int) -> Run:
        return Run(
            range(self.rows.start + rows, self.rows.stop + rows),
            range(self.keys.start + keys, self.keys.stop + keys),
        )


Runs = tuple[Run, ...]


def runs_of(starts: Tensor, ends: Tensor, counted: Tensor | None = None) -> Runs:
    """Query i sees ``keys[starts[i]:ends[i]]``, and at least one. All three are on the host."""
    counted = torch.ones_like(starts, dtype=torch.bool) if counted is None else counted
    differs = (starts.diff() != 0) | (ends.diff() != 1) | (counted[1:] != counted[:-1])
    cuts = [0, *(differs.nonzero().flatten() + 1).tolist(), len(starts)]
    return tuple(
        Run(range(first, stop), range(int(starts[first]), int(ends[stop - 1])))
        for first, stop in pairwise(cuts)
        if counted[first]
    )


class Piece:
    """The runs of one launch. Its own `runs` count within the rows and keys that it takes."""

    def __init__(self, runs: Sequence[Run], device: torch.device) -> None:
        self.rows = Rows([run.rows for run in runs], device)
        self.keys = Rows([run.keys for run in runs], device)
        spans = zip(pairwise((0, *self.rows.ends)), pairwise((0, *self.keys.ends)), strict=True)
        self.runs = tuple(Run(range(*rows), range(*keys)) for rows, keys in spans)
        self.device = device

    @functools.cached_property
    def ends(self) -> tuple[Tensor, Tensor]:
        """Where each run's rows and keys end, on the device."""
        with torch.inference_mode(False):
            sides = (
                torch.tensor(side.ends, dtype=torch.int32, device="cpu")
                for side in (self.rows, self.keys)
            )
            return next(sides).to(self.device), next(sides).to(self.device)


# All layers and both passes share them, so their lengths go to the device once.
@device_cache(maxsize=128)
def cut(
    runs: Runs, device: torch.device, most_rows: int = MOST_ROWS, most_runs: int = MOST_RUNS
) -> list[Piece]:
    return [Piece(group, device) for group in _groups(runs, most_rows, most_runs)]


def _groups(runs: Runs, most_rows: int, most_runs: int) -> Iterator[list[Run]]:
    group: list[Run] = []
    rows = keys = 0
    for run in runs:
        while run.rows:
            head = run.part(0, most_rows - rows)
            is_full = rows == most_rows or len(group) == most_runs
            if group and (is_full or keys + len(head.keys) > _MOST_JOINED_KEYS):
                yield group
                group, rows, keys = [], 0, 0
                continue
            group.append(head)
            rows, keys = rows + len(head.rows), keys + len(head.keys)
            run = Run(run.rows[len(head.rows) :], run.keys)
    if group:
        yield group


def blocks(piece: Piece, scores: int) -> list[Piece]:
    """One run each, with about that many pairs of a query and a key at most."""
    longest = max(len(run.keys) for run in piece.runs)
    return cut(piece.runs, piece.device, max(1, scores // longest), 1)


def over(
    pieces: Sequence[Piece],
    function: Callable[..., Sequence[Tensor]],
    by_row: Sequence[Tensor],
    by_key: Sequence[Tensor],
    row_results: int,
) -> list[Tensor]:
    """Call ``function(piece, *by_row, *by_key)`` on pieces that hold every row between them.

    Its first results are by row. The others are by key, and are summed in fp32.
    """
    rows, keys = len(by_row[0]), len(by_key[0])
    totals: list[Tensor] = []
    for piece in pieces:
        results = function(piece, *map(piece.rows.take, by_row), *map(piece.keys.take, by_key))
        if len(pieces) == 1 and len(results) == row_results:
            return list(results)
        totals = totals or [
            *(x.new_empty((rows, *x.shape[1:])) for x in results[:row_results]),
            *(x.new_zeros((keys, *x.shape[1:]), dtype=wide(x)) for x in results[row_results:]),
        ]
        for place, (total, result) in enumerate(zip(totals, results, strict=True)):
            (piece.rows.put if place < row_results else piece.keys.add)(total, result)
        del results, result
    return totals


def wide(tensor: Tensor) -> torch.dtype:
    return torch.promote_types(tensor.dtype, torch.float32)
