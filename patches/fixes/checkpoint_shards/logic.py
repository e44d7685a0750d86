"""Chooses the ranks that write the shards of the torch format."""

from __future__ import annotations

from typing import Any

from npu_adapter.patching import Original, Overlay, swapped


def save_checkpoint(original: Original, *args: Any, **kwargs: Any) -> Any:
    from megatron.training import checkpointing

    ranks = checkpointing.mpu

    def unless_first() -> int:
        """The first rank of either kind counts as first."""
        return ranks.get_expert_data_parallel_rank() and ranks.get_data_parallel_rank()

    with swapped(checkpointing, mpu=Overlay(ranks, get_expert_data_parallel_rank=unless_first)):
        return original(*args, **kwargs)
