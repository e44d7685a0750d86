"""Refuses to save what `to_megatron` has found to differ between the ranks."""

from __future__ import annotations

from typing import Any

from npu_adapter.checkpoint.copies import FAULT
from npu_adapter.errors import CheckpointError
from npu_adapter.patching import Original


def save(original: Original, sharded_state_dict: Any, *args: Any, **kwargs: Any) -> Any:
    from megatron.core.dist_checkpointing.dict_utils import nested_values

    for entry in nested_values(sharded_state_dict):
        if fault := getattr(entry, FAULT, None):
            raise CheckpointError(fault)
    return original(sharded_state_dict, *args, **kwargs)
