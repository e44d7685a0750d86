"""Megatron saves what several ranks hold under one name from the first of them, and compares
nothing. ``to_megatron`` does compare, but cannot know whether a save or a load follows. So the
save refuses what it has found.

Retire it when Megatron compares replicas as it saves.
"""

from npu_adapter.patching import Patch, Target, around

PATCH = Patch(
    "checkpoint_copies",
    "Refuses to save from to_megatron a value that differs between the ranks.",
    [
        Target(
            "megatron.core.dist_checkpointing.serialization:"
            "save(sharded_state_dict, checkpoint_dir, ...)",
            around(f"{__name__}.logic:save"),
            shared=True,
        ),
    ],
    after=["checkpoint_save"],
)
