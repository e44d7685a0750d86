"""Attention masks under context parallelism. Megatron cuts their rows and keeps their columns."""

from __future__ import annotations

import torch
import torch.distributed as dist
from torch import Tensor

from npu_adapter.errors import UnsupportedError
from npu_adapter.ops.memo import once
from npu_adapter.parallel.context.order import Order, zigzag


def own_positions(tokens: int, group: dist.ProcessGroup, device: torch.device) -> Tensor:
    """The places in the sequence of this rank's `tokens`."""
    ranks = group.size()
    return zigzag((tokens * ranks,), ranks, device).positions.chunk(ranks)[group.rank()]


def own_rows(given: Tensor, query: Tensor, key: Tensor, group: dist.ProcessGroup) -> Tensor:
    """Return the mask as ``[b, n, rows of this rank or 1, all keys]``."""
    ranks = group.size()
    queries, keys = len(query), len(key) * ranks
    mask = given[None, None] if given.dim() == 2 else given
    allowed = [(1, query.shape[1]), (1, query.shape[2]), (1, queries, queries * ranks), (keys,)]
    fits = mask.dim() == 4 and all(n in ok for n, ok in zip(mask.shape, allowed, strict=True))
    if not fits or mask.dtype != torch.bool:
        raise UnsupportedError(
            f"the attention mask is {given.dtype} {list(given.shape)}. Over {ranks} context-"
            f"parallel ranks it must be bool [batch, 1, {queries}, {keys}], as "
            "get_batch_on_this_cp_rank cuts it, or uncut, or None."
        )
    if mask.shape[2] in (1, queries):
        return mask
    rows = own_positions(queries, group, mask.device)
    return once(mask, ("own rows", group), lambda: mask.index_select(2, rows))


def gather_rows(mask: Tensor, group: dist.ProcessGroup, order: Order) -> Tensor:
    """The rows of the whole group, in true order. They travel once for all layers."""

    def gather() -> Tensor:
        own = mask.movedim(2, 0).contiguous()
        rows = own.new_empty((len(own) * group.size(), *own.shape[1:]))
        dist.all_gather(list(rows.chunk(group.size())), own, group=group)
        return rows.index_select(0, order.sources).movedim(0, 2).contiguous()

    return mask if mask.shape[2] == 1 else once(mask, ("all rows", group), gather)
