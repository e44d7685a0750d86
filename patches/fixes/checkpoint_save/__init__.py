"""Megatron writes a checkpoint over the one that its folder holds, and empties the tracker before
it writes the new number. If the save fails, the rest loads as a mixture of the two, or not at all.
Here a save is written aside and then takes effect in one step. Its files get checksums that other
readers pass over.

Retire it when Megatron replaces a checkpoint in one step.
"""

from npu_adapter.patching import Fix, Patch, Target, around

PATCH = Patch(
    "checkpoint_save",
    "Keeps a checkpoint whole until the one that is saved over it is complete.",
    [
        Target(
            "megatron.core.dist_checkpointing.serialization:"
            "save(sharded_state_dict, checkpoint_dir, ...)",
            around(f"{__name__}.replacing:save"),
            shared=True,
        ),
        Target(
            "megatron.training.checkpointing:save_checkpoint(iteration, model, ...)",
            around(f"{__name__}.training_save:save_checkpoint"),
            shared=True,
        ),
        Target(
            "megatron.training.checkpointing:"
            "cleanup_old_non_persistent_checkpoint(save_dir, leave_ckpt_num, do_async)",
            around(f"{__name__}.training_save:cleanup_old_non_persistent_checkpoint"),
        ),
        Target(
            "torch.distributed.checkpoint.filesystem:"
            "FileSystemWriter.write_data(self, plan, planner)",
            around(f"{__name__}.replacing:write_data"),
        ),
        Target(
            "torch.distributed.checkpoint.filesystem:"
            "FileSystemWriter.finish(self, metadata, results)",
            around(f"{__name__}.replacing:finish"),
        ),
    ],
    fix=Fix([], None),
)
