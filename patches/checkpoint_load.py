"""Megatron reads a torch_dist checkpoint straight into the model, so a truncated file shows only
when half of it has been overwritten, and as an unpickling error. Objects that a GPU job saved, such
as its loss scale, name a CUDA device: they are read onto the host instead.

Retire it when Megatron checks its files first and reads objects onto the host.
"""

from npu_adapter.patching.patch import Patch, Target
from npu_adapter.patching.wrap import around

_PACKAGE = "megatron.core.dist_checkpointing"

PATCH = Patch(
    "checkpoint_load",
    "Refuses truncated checkpoints before reading, and reads objects that were saved on a GPU.",
    [
        Target(
            f"{_PACKAGE}.strategies.torch:TorchDistLoadShardedStrategy.load",
            around("npu_adapter.mcore.saving.reading:load"),
            parameters=["self", "sharded_state_dict", "checkpoint_dir", ...],
        ),
        Target(
            f"{_PACKAGE}.strategies.torch:MCoreLoadPlanner.create_local_plan",
            around("npu_adapter.mcore.saving.reading:create_local_plan"),
            parameters=["self"],
        ),
        # Where the common state is one more object among the others.
        Target(
            f"{_PACKAGE}.serialization:load_common_state_dict",
            around("npu_adapter.mcore.saving.reading:load_common_state_dict"),
            parameters=["checkpoint_dir", ...],
            since="0.19",
        ),
    ],
)
