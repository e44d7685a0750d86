"""The indexer's choice of keys, on ``npu_lightning_indexer``."""

from __future__ import annotations

from typing import NamedTuple

import torch
import torch_npu
from torch import Tensor
from torch.nn import functional

from npu_adapter.ops import chips, guard
from npu_adapter.ops.dsa_kernels import checks, limits, masks
from npu_adapter.ops.dsa_kernels.pieces import Piece, Runs, blocks, cut, over, wide
from npu_adapter.ops.recent import launch


class Indexer(NamedTuple):
    """A key's score is the weighted sum of its products with each head of the query.

    Attributes:
        query: ``[t, heads, d]``.
        weights: ``[t, heads]``.
        key: ``[keys, d]``.
        relu: Negative products count as zero.
    """

    query: Tensor
    weights: Tensor
    key: Tensor
    relu: bool = True

    def why_not(self) -> str | None:
        """The limits that all of its kernels share."""
        if not self.relu:
            return "the indexer has no ReLU"
        if self.key.shape[-1] != limits.HEAD:
            return f"the indexer's head size is not {limits.HEAD}"
        narrow = [self.weights] * (self.weights.dtype != torch.float32)
        return limits.why_not_half(self.query, self.key, *narrow)

    def products(self) -> Tensor:
        """``[t, heads, keys]``."""
        products = self.query.to(wide(self.query)) @ self.key.to(wide(self.query)).T
        return products.relu_() if self.relu else products

    def scores(self, products: Tensor) -> Tensor:
        return (self.weights.to(products.dtype)[:, None] @ products)[:, 0]


@torch.no_grad()
def select(indexer: Indexer, runs: Runs, count: int) -> Tensor:
    """Each query's `count` best keys, in int32 and counted from its run's first key.

    A query that sees fewer has them first in its row. The rest of that row means nothing.
    """
    if count > limits.COUNTS[-1]:
        count = min(count, max(len(run.keys) for run in runs))
    reason = indexer.why_not() or _why_not(indexer, count)

    def one(piece: Piece, *tensors: Tensor) -> list[Tensor]:
        return [launch(_select, reason, piece, *tensors, indexer.relu, count)]

    return over(cut(runs, indexer.key.device), one, indexer[:2], [indexer.key], 1)[0]


def _why_not(indexer: Indexer, count: int) -> str | None:
    heads = indexer.query.shape[1]
    if count > 2048 and count not in limits.COUNTS:
        return "the top-k is above 2048, and no multiple of 1024 up to 8192"
    if heads > 64:
        return "the indexer has more than 64 heads"
    if torch_npu.npu.get_soc_version() in chips.A5:
        if heads not in (8, 16, 24, 32, 64):
            return "the indexer does not have 8, 16, 24, 32 or 64 heads, on an A5"
        if indexer.weights.dtype == torch.float32:
            return "the indexer's weights are float32, on an A5"
    return None


def _kernel(
    piece: Piece, query: Tensor, weights: Tensor, key: Tensor, _: bool, count: int
) -> Tensor:
    indices = torch_npu.npu_lightning_indexer(
        query.contiguous(),
        key[:, None].contiguous(),
        weights.contiguous(),
        actual_seq_lengths_query=piece.ends[0],
        actual_seq_lengths_key=piece.ends[1],
        layout_query="TND",
        layout_key="TND",
        sparse_count=count,
        sparse_mode=3,
    )[0]
    return indices[:, 0]


def _plain(
    piece: Piece, query: Tensor, weights: Tensor, key: Tensor, relu: bool, count: int
) -> Tensor:
    def one(_: Piece, query: Tensor, weights: Tensor, key: Tensor) -> list[Tensor]:
        indexer = Indexer(query, weights, key, relu)
        seen, width = masks.seen_by(len(query), len(key), key.device), min(count, len(key))
        scores = indexer.scores(indexer.products())
        best = scores.masked_fill_(masks.beyond(seen, len(key)), -torch.inf).topk(width).indices
        best = best.int().masked_fill_(masks.beyond(seen, width), -1)
        return [functional.pad(best, (0, count - width), value=-1)]

    return over(blocks(piece, limits.SCORES // query.shape[1]), one, [query, weights], [key], 1)[0]


_select = guard.Guarded(
    "npu_lightning_indexer", limits.PATCH, _kernel, _plain, limits.kind, checks.selection
)
