"""Refuses flat optimizer state of another grid. The weights' shards show which grid saved it."""

from __future__ import annotations

from typing import Any

from npu_adapter.errors import UnsupportedError
from npu_adapter.mcore.saving import reading


@reading.before_load
def load(template: Any, folder: Any) -> Any:
    from megatron.core.dist_checkpointing.dict_utils import nested_values

    wanted = {v.key: v for v in nested_values(template) if hasattr(v, "replica_id")}
    if any(".dp_group_idx_" in key for key in wanted):
        saved = reading.saved_entries(folder) or {}
        for key in wanted.keys() & saved.keys():
            if key.endswith("linear_qkv.weight") and hasattr(wanted[key], "local_shape"):
                before = saved[key].size[-1] // saved[key].chunks[0].sizes[-1]
                _compare(before, wanted[key].global_shape[-1] // wanted[key].local_shape[-1])
    return template


def _compare(before: int, now: int) -> None:
    """Only 2D cuts this weight's columns, over y. A grid with one y has the shards of 1D."""
    if before != now:
        saved, this = (
            f"2D (tp_2d) with tp_y {y}" if y > 1 else "1D or tp_y 1" for y in (before, now)
        )
        raise UnsupportedError(
            f"The checkpoint's optimizer state is flat, and its tensor-parallel layout is {saved}, "
            f"but this run's is {this}. Save it in its own layout in the fully_reshardable format "
            "(--dist-ckpt-optim-fully-reshardable), or load only the weights."
        )
