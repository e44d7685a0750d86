"""Chooses the ranks that write the shards of the torch format."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from npu_adapter.patching.in_call import swapped


class _Ranks:
    """Megatron's ``parallel_state``, in which the first rank of either kind counts as first."""

    def __init__(self, ranks: Any) -> None:
        self._ranks = ranks

    def __getattr__(self, name: str) -> Any:
        return getattr(self._ranks, name)

    def get_expert_data_parallel_rank(self) -> int:
        return self._ranks.get_expert_data_parallel_rank() and self._ranks.get_data_parallel_rank()


def save_checkpoint(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    from megatron.training import checkpointing

    with swapped(checkpointing, mpu=_Ranks(checkpointing.mpu)):
        return original(*args, **kwargs)
