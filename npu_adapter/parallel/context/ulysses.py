"""Ulysses attention: each rank attends over the whole sequence, for its share of the heads."""

from __future__ import annotations

import math
from collections.abc import Callable

import torch.distributed as dist
from torch import Tensor

from npu_adapter.errors import UnsupportedError
from npu_adapter.parallel.context.all_to_all import AllToAll
from npu_adapter.parallel.context.order import Order

LocalAttention = Callable[[Tensor, Tensor, Tensor], Tensor]


def ulysses_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    local: LocalAttention,
    group: dist.ProcessGroup,
    order: Order | None = None,
    kv_order: Order | None = None,
) -> Tensor:
    """Run `local` on whole sequences, with one all-to-all before it and one after.

    Tensors are ``[sequence, ..., heads, dim]``, here and for `local`. Without an `order`, rank r
    holds the r-th contiguous part. `kv_order` is for keys that are ordered unlike the queries.
    """
    return start_ulysses(query, key, value, group, order, kv_order)(local)


def start_ulysses(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    group: dist.ProcessGroup,
    order: Order | None = None,
    kv_order: Order | None = None,
) -> Callable[[LocalAttention], Tensor]:
    """Send the inputs off, and return the function that waits for them and does the rest."""
    ranks = group.size()
    if ranks == 1:
        return lambda local: local(query, key, value)
    heads, kv_heads = query.shape[-2], key.shape[-2]
    require_whole_heads(heads, kv_heads, ranks)
    # The fewest copies of each KV head that give every rank whole heads, for its own queries.
    if (copies := ranks // math.gcd(kv_heads, ranks)) > 1:
        key, value = (_repeat_heads(tensor, copies) for tensor in (key, value))
    orders = [order, *[kv_order or order] * 2]
    inputs = AllToAll([query, key, value], orders, group, split_heads=True)

    def finish(local: LocalAttention) -> Tensor:
        return AllToAll([local(*inputs.wait())], [order], group, split_heads=False).wait()[0]

    return finish


def require_whole_heads(heads: int, kv_heads: int, ranks: int) -> None:
    if heads % kv_heads:
        raise UnsupportedError(
            f"{heads} query heads cannot share {kv_heads} KV heads. Make the first a multiple of "
            "the second, and check that the heads are the last dimension but one."
        )
    if heads % ranks:
        raise UnsupportedError(
            f"Ulysses attention cannot share {heads} heads among {ranks} ranks. Use a group whose "
            f"size divides {heads}."
        )


def _repeat_heads(tensor: Tensor, copies: int) -> Tensor:
    return tensor.unsqueeze(-2).expand(*tensor.shape[:-1], copies, -1).flatten(-3, -2)
