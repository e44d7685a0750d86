"""Attention masks under context parallelism. Megatron cuts their rows and keeps their columns."""

from __future__ import annotations

from dataclasses import replace

import torch
import torch.distributed as dist
from torch import Tensor

from npu_adapter.errors import UnsupportedError
from npu_adapter.ops.attention import Options
from npu_adapter.ops.memo import derived
from npu_adapter.parallel.context.order import Order, zigzag


def with_own_rows(
    options: Options, query: Tensor, key: Tensor, group: dist.ProcessGroup, may_be_causal: bool
) -> Options:
    """Return the options with a mask ``[b, n, rows of this rank or 1, all keys]``, or with none.

    Megatron's loader supplies the causal mask by default. With `may_be_causal`, that one is
    recognised, and gives way to causal attention.
    """
    if (given := options.mask) is None:
        return options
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
    if mask.shape[2] == 1:
        return replace(options, mask=mask)
    rows = zigzag((queries * ranks,), ranks, mask.device).positions.chunk(ranks)[group.rank()]
    if mask.shape[2] != queries:
        whole = mask
        mask = derived(whole, ("own rows", group), lambda: whole.index_select(2, rows))
    if may_be_causal and derived(
        mask, ("only causal", group), lambda: _only_causal(mask, rows, group)
    ):
        return replace(options, mask=None, causal=True)
    return replace(options, mask=mask)


def gather_rows(mask: Tensor, group: dist.ProcessGroup, order: Order) -> Tensor:
    """The rows of the whole group, in true order. They travel once for all layers."""

    def gather() -> Tensor:
        own = mask.movedim(2, 0).contiguous()
        rows = own.new_empty((len(own) * group.size(), *own.shape[1:]))
        dist.all_gather(list(rows.chunk(group.size())), own, group=group)
        return rows.index_select(0, order.sources).movedim(0, 2).contiguous()

    return mask if mask.shape[2] == 1 else derived(mask, ("all rows", group), gather)


def _only_causal(mask: Tensor, rows: Tensor, group: dist.ProcessGroup) -> bool:
    future = torch.arange(mask.shape[-1], device=mask.device) > rows[:, None]
    # The answer decides which collectives follow, so all ranks need the same one.
    differs = (mask != future).any().to(torch.int32).view(1)
    dist.all_reduce(differs, group=group)
    return not differs.item()
