"""Megatron writes a checkpoint over the one that its folder holds. If the save fails, the rest
loads as a mixture of the two. Here the old one stays whole until the new one is, and ``.metadata``,
the one file that has no checksum, gets one that other readers pass over.

Retire it when Megatron replaces a checkpoint in one step.
"""

from npu_adapter.patching.patch import Patch, Target
from npu_adapter.patching.wrap import around

PATCH = Patch(
    "checkpoint_save",
    "Keeps a checkpoint whole until the one that is saved over it is complete.",
    [
        Target(
            "megatron.core.dist_checkpointing.serialization:save",
            around("npu_adapter.mcore.saving.replacing:save"),
            parameters=["sharded_state_dict", "checkpoint_dir", ...],
            shared=True,
        ),
        Target(
            "megatron.training.checkpointing:save_checkpoint",
            around("npu_adapter.mcore.saving.iterations:save_checkpoint"),
            parameters=["iteration", "model", ...],
            shared=True,
        ),
        Target(
            "torch.distributed.checkpoint.filesystem:FileSystemWriter.finish",
            around("npu_adapter.mcore.saving.replacing:finish"),
            parameters=["self", "metadata", "results"],
        ),
    ],
)
