"""Lets one rank of each node take the part of rank 0 while datasets are built."""

from __future__ import annotations

import contextlib
import sys
from argparse import Namespace
from typing import Any

import torch
import torch.distributed as dist

from npu_adapter.patching.in_call import Original, Overlay, swapped

# Each asks for the rank, to decide who writes.
_MODULES = ("blended_megatron_dataset_builder", "blended_dataset", "gpt_dataset", "masked_dataset")
# None unless the job has the flag.
_local_rank: int | None = None


def note_the_node(args: Namespace) -> None:
    global _local_rank
    _local_rank = args.local_rank if getattr(args, "no_shared_storage", False) else None


def build(original: Original, builder: Any) -> Any:
    if _local_rank is None or not dist.is_initialized():
        return original(builder)
    from megatron.core.datasets.utils import compile_helpers

    rank, reads = dist.get_rank(), builder.is_built_on_rank
    # A node's first rank may be of a middle stage, which reads no data.
    ranks: list[Any] = [None] * dist.get_world_size()
    dist.all_gather_object(ranks, (rank - _local_rank, bool(reads())))
    writers = [other for other, entry in enumerate(ranks) if entry == (rank - _local_rank, True)]
    # Rank 0 goes first, alone: nodes that share the folder after all must not write it together.
    with swapped(builder, is_built_on_rank=lambda: rank == 0 and reads()):
        original(builder)
    if rank == 0 or writers[:1] != [rank]:
        return original(builder)
    compile_helpers()
    as_rank_zero = Overlay(torch, distributed=Overlay(dist, get_rank=lambda: 0))
    with contextlib.ExitStack() as stack:
        for module in filter(
            None, (sys.modules.get(f"megatron.core.datasets.{m}") for m in _MODULES)
        ):
            stack.enter_context(swapped(module, torch=as_rank_zero))
        return original(builder)
