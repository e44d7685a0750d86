"""Megatron saves what several ranks hold under one name from the first of them, and compares
nothing. ``to_megatron`` does compare, but cannot know whether a save or a load follows. So the
save refuses what it has found.

Retire it when Megatron compares replicas as it saves.
"""

from typing import Any

from npu_adapter.errors import CheckpointError
from npu_adapter.patching import Original, Patch, Target, around

PATCH = Patch(
    "checkpoint_copies",
    "Refuses to save from to_megatron a value that differs between the ranks.",
    [
        Target(
            "megatron.core.dist_checkpointing.serialization:"
            "save(sharded_state_dict, checkpoint_dir, ...)",
            around(f"{__name__}:save"),
            shared=True,
        ),
    ],
    after=["checkpoint_save"],
)


def save(original: Original, sharded_state_dict: Any, *args: Any, **kwargs: Any) -> Any:
    from megatron.core.dist_checkpointing.dict_utils import nested_values

    from npu_adapter.checkpoint.copies import FAULT

    for entry in nested_values(sharded_state_dict):
        if fault := getattr(entry, FAULT, None):
            raise CheckpointError(fault)
    return original(sharded_state_dict, *args, **kwargs)
