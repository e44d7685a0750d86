"""Puts Ulysses, the ring, or one inside the other behind Megatron's core attention."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import torch.distributed as dist
from torch import Tensor

from npu_adapter.errors import UnsupportedError
from npu_adapter.mcore.attention.dot_product import AttentionAcrossRanks
from npu_adapter.ops.attention import Options, Packing, attention
from npu_adapter.parallel.context import masks
from npu_adapter.parallel.context.dropout import own_dropout_stream
from npu_adapter.parallel.context.order import require_even_chunks, zigzag
from npu_adapter.parallel.context.ring import ring_attention
from npu_adapter.parallel.context.ulysses import ulysses_attention
from npu_adapter.patches.features.context_parallel import choice
from npu_adapter.patching import Original

Attention = Callable[[Tensor, Tensor, Tensor, Options], Tensor]


def init(original: Original, self: Any, *args: Any, **kwargs: Any) -> None:
    original(self, *args, **kwargs)
    config = self.config
    # With these, each micro-batch brings a group of its own.
    dynamic = ("hybrid_context_parallel", "dynamic_context_parallel")
    if config.context_parallel_size > 1 or any(getattr(config, n, False) for n in dynamic):
        choice.check_config(config)
        across_ranks: AttentionAcrossRanks = AcrossRanks(
            config, self.cp_comm_type, self.pg_collection
        )
        self.across_ranks = across_ranks


@dataclass
class AcrossRanks:
    """The ``across_ranks`` of one attention module."""

    config: Any
    requested: str | None
    groups: Any

    def __post_init__(self) -> None:
        wanted, found = self.config.context_parallel_size, self._group().size()
        if found != wanted:
            raise UnsupportedError(
                f"the config has context_parallel_size={wanted}, but the context-parallel group "
                f"has {found} ranks. Pass the same size to initialize_model_parallel."
            )
        if self.requested == choice.BOTH and wanted > 1:
            self._hierarchy()

    def group_for(self, packed: Any) -> dist.ProcessGroup | None:
        group = getattr(packed, "cp_group", None) or self._group()
        return None if group.size() == 1 or getattr(packed, "local_cp_size", None) == 1 else group

    def __call__(
        self, query: Tensor, key: Tensor, value: Tensor, options: Options, group: dist.ProcessGroup
    ) -> Tensor:
        ends = _checked_ends(query, key, options, group.size())
        algorithm = choice.choose(self.config, self.requested, group.size())
        with own_dropout_stream(group.rank()) if options.dropout else contextlib.nullcontext():
            if algorithm == choice.RING:
                return ring_attention(query, key, value, options, group)
            if algorithm == choice.ULYSSES:
                return _ulysses(query, key, value, options, ends, group, attention)
            # Together, the ranks of an inner group hold what one rank of the outer ring would.
            inner, outer = self._hierarchy()
            ends = [tuple(end // outer.size() for end in side) for side in ends]
            ring = functools.partial(ring_attention, group=outer)
            return _ulysses(query, key, value, options, ends, inner, ring)

    def _group(self) -> dist.ProcessGroup:
        from megatron.core import parallel_state

        return getattr(self.groups, "cp", None) or parallel_state.get_context_parallel_group()

    def _hierarchy(self) -> list[dist.ProcessGroup]:
        from megatron.core import parallel_state

        groups = getattr(self.groups, "hcp", None)
        groups = groups or parallel_state.get_hierarchical_context_parallel_groups(False) or []
        wanted = list(self.config.hierarchical_context_parallel_sizes)
        if (found := [group.size() for group in groups]) != wanted:
            raise UnsupportedError(
                f"the config has hierarchical_context_parallel_sizes={wanted}, but the groups have "
                f"the sizes {found}. Pass the same sizes to initialize_model_parallel."
            )
        return groups


def _checked_ends(
    query: Tensor, key: Tensor, options: Options, ranks: int
) -> list[tuple[int, ...]]:
    """Where the documents end, for queries and for keys. All ranks refuse alike."""
    if options.bias is not None:
        raise UnsupportedError(
            "an attention bias cannot be combined with context parallelism on an NPU. Use rotary "
            "or learned positions, or set context_parallel_size to 1."
        )
    totals = len(query) * ranks, len(key) * ranks
    packing = options.packing or Packing(totals[:1], totals[1:])
    ends = [packing.query_ends, packing.key_ends]
    for side, total in zip(ends, totals, strict=True):
        if side[-1:] != (total,):
            raise UnsupportedError(
                f"the packed sequences end at {list(side)}, but {ranks} context-parallel ranks "
                f"hold {total} tokens. Pass the cumulative lengths of the uncut batch, with any "
                "padding counted into cu_seqlens_q_padded and cu_seqlens_kv_padded."
            )
        require_even_chunks(side, ranks)
    packing.segments(*totals, options.causal)  # Checks the real lengths against the padded ones.
    return ends


def _ulysses(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    options: Options,
    ends: list[tuple[int, ...]],
    group: dist.ProcessGroup,
    local: Attention,
) -> Tensor:
    ranks, rank = group.size(), group.rank()
    order, kv_order = (zigzag(side, ranks, query.device) for side in ends)
    if options.sink is not None:
        options = replace(options, sink=options.sink.chunk(ranks)[rank])
    if options.largest_logits is not None:
        options = replace(options, largest_logits=options.largest_logits.chunk(ranks)[rank])
    if options.mask is not None:
        mask = masks.gather_rows(options.mask, group, order)
        options = replace(options, mask=mask if mask.shape[1] == 1 else mask.chunk(ranks, 1)[rank])
    return ulysses_attention(
        query, key, value, lambda q, k, v: local(q, k, v, options), group, order, kv_order
    )
