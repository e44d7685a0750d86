"""Cuts a packed batch for context parallelism, a job that Megatron leaves to TransformerEngine."""

from __future__ import annotations

from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor

from npu_adapter.errors import UnsupportedError
from npu_adapter.parallel.context.order import zigzag_positions
from npu_adapter.patching.in_call import Original, bind

_NOT_PER_TOKEN = ("attention_mask", "cu_seqlens", "cu_seqlens_padded", "max_seqlen")


def thd_get_partitioned_indices(cu_seqlens: Tensor, tokens: int, ranks: int, rank: int) -> Tensor:
    """Return the places of the tokens that `rank` holds. The name is TransformerEngine's."""
    ends = cu_seqlens.flatten().tolist()[1:]
    if not ends or ends[-1] != tokens:
        raise UnsupportedError(
            f"the packed batch has {tokens} tokens, but its cumulative lengths end at "
            f"{ends[-1] if ends else 0}. Count any padding at the end into the last padded length."
        )
    return zigzag_positions(ends, ranks)[rank].to(cu_seqlens.device, torch.int32)


def tex_stand_in(tex: Any) -> Any:
    """Stands for TransformerEngine's ``tex`` in the Megatron modules that cut packed batches."""
    return tex or SimpleNamespace(thd_get_partitioned_indices=thd_get_partitioned_indices)


def get_thd_batch_on_this_cp_rank(original: Original, *args: Any, **kwargs: Any) -> Any:
    """Upstream's asserts a TransformerEngine version, unless there is one rank."""
    from megatron.core import parallel_state

    given = bind(original, args, kwargs).arguments
    ranks, rank = given.get("cp_size"), given.get("cp_rank")
    ranks = parallel_state.get_context_parallel_world_size() if ranks is None else ranks
    rank = parallel_state.get_context_parallel_rank() if rank is None else rank
    batch, packed = original(**{**given, "cp_size": 1, "cp_rank": 0})
    # A later pipeline stage has labels and no tokens, or nothing at all.
    names = [n for n, value in batch.items() if n not in _NOT_PER_TOKEN and value is not None]
    if ranks > 1 and names:
        padded = given["cu_seqlens_padded"]
        lengths = given["cu_seqlens"] if padded is None else padded
        held = thd_get_partitioned_indices(lengths, batch[names[0]].shape[1], ranks, rank)
        batch.update({name: batch[name].index_select(1, held) for name in names})
    return batch, packed
