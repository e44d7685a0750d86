"""The kernel calls of one ring step: which rows each takes, and with which options."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from itertools import pairwise, repeat
from typing import NamedTuple

import torch
from torch import Tensor

from npu_adapter.errors import UnsupportedError
from npu_adapter.ops.attention import Options, Packing
from npu_adapter.ops.device_cache import device_cache
from npu_adapter.ops.rows import Rows
from npu_adapter.parallel.context.order import zigzag
from npu_adapter.parallel.context.ring_plan import Document, Window, plan_step


class Call(NamedTuple):
    queries: Rows
    keys: Rows
    options: Options
    idle: Tensor | None = None
    """Queries that a mask leaves without a key here. They see all keys, and count for nothing."""

    def has_the_queries_of(self, other: Call) -> bool:
        """Packed, they must also be cut into the same sequences."""
        is_cut_alike = not self.options.packing or self.queries.ends == other.queries.ends
        return is_cut_alike and self.queries.is_same(other.queries)

    def fill_idle(self, statistic: Tensor, filler: float) -> Tensor:
        return statistic if self.idle is None else statistic.masked_fill(self.idle, filler)


def calls_of_step(
    rank: int,
    source: int,
    ranks: int,
    options: Options,
    sizes: tuple[int, int],
    device: torch.device,
) -> list[Call]:
    """The calls of `rank` on the keys of `source`. `sizes` are a rank's queries and keys."""
    documents = _documents(options, sizes[0] * ranks, sizes[1] * ranks)
    if options.band != (None, None) and documents[0] != documents[1]:
        raise UnsupportedError(
            "ring attention with causality or a window needs queries and keys of equal lengths, "
            f"not {[d.real for d in documents[0]]} and {[d.real for d in documents[1]]}. Use "
            "cp_comm_type='a2a'."
        )
    if options.mask is not None:
        return [_masked_call(rank, source, ranks, options, options.mask, sizes)]
    calls = []
    for queries, keys, window in _planned(rank, source, ranks, *documents, options.band, device):
        before, after = (-1 if side is None else side for side in window)
        packing = options.packing and Packing(queries.ends, keys.ends)
        block = replace(
            options,
            causal=False,
            window=(before, after),
            packing=packing,
            sink=None,
            documents=None,
        )
        calls.append(Call(queries, keys, block))
    return calls


def _documents(
    options: Options, queries: int, keys: int
) -> tuple[tuple[Document, ...], tuple[Document, ...]]:
    def side(ends: Sequence[int], real: Sequence[int] | None) -> tuple[Document, ...]:
        padded = [end - start for start, end in pairwise([0, *ends])]
        return tuple(map(Document, padded, real or padded, options.documents or repeat(())))

    packing = options.packing or Packing((queries,), (keys,))
    return (
        side(packing.query_ends, packing.query_lengths),
        side(packing.key_ends, packing.key_lengths),
    )


# All layers and both passes share a plan, so its indices go to the device once.
@device_cache(maxsize=512)
def _planned(
    rank: int,
    source: int,
    ranks: int,
    documents: tuple[Document, ...],
    kv_documents: tuple[Document, ...],
    window: Window,
    device: torch.device,
) -> list[tuple[Rows, Rows, Window]]:
    blocks = plan_step(rank, source, ranks, documents, kv_documents, window)
    return [(Rows(b.queries, device), Rows(b.keys, device), b.window) for b in blocks]


def _masked_call(
    rank: int, source: int, ranks: int, options: Options, mask: Tensor, sizes: tuple[int, int]
) -> Call:
    rows, columns = (
        zigzag((size * ranks,), ranks, mask.device).positions.chunk(ranks)[holder]
        for size, holder in zip(sizes, (rank, source), strict=True)
    )
    hidden = mask.index_select(-1, columns)
    before, after = options.band
    if before is not None:
        hidden = hidden | (columns < rows[:, None] - before)
    if after is not None:
        hidden = hidden | (columns > rows[:, None] + after)
    # What the kernel gives for a row without keys is not documented, so it gets none.
    idle = hidden.all(-1, keepdim=True)
    block = replace(options, causal=False, window=None, mask=hidden & ~idle, sink=None)
    queries, keys = (Rows([range(size)], mask.device) for size in sizes)
    return Call(queries, keys, block, idle.squeeze(-1).permute(2, 0, 1))
