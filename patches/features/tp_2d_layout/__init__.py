"""The distributed optimizer saves its state as flat buffers, and Megatron takes equal
tensor-parallel sizes for equal layouts. State from another 2D grid, or between 2D and 1D, would
reach other parameters than it came from.

Retire it with tp_2d.
"""

from npu_adapter.patching import Patch, Target, around

PATCH = Patch(
    "tp_2d_layout",
    "Refuses flat optimizer state that another 2D grid saved, in any training loop.",
    [
        Target(
            "megatron.core.dist_checkpointing.serialization:"
            "load(sharded_state_dict, checkpoint_dir, ...)",
            around(f"{__name__}.logic:load"),
            shared=True,
        ),
    ],
    after=["checkpoint_load", "spec_checkpoints", "expert_order", "optimizer_state"],
)
