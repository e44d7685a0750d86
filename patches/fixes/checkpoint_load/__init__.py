"""Megatron reads a checkpoint straight into the model, and checks no checksum. Damaged bytes become
wrong weights, and a truncated file shows when half of the model has been overwritten, in an error
that names no file. Objects that a GPU job saved, such as its loss scale, name a CUDA device: they
are read onto the host instead. Up to 0.20, --ckpt-step can mix two checkpoints of the torch format.

Retire it when Megatron checks its files first and reads objects onto the host.
"""

from npu_adapter.patching import Fix, Patch, Target, around

_PACKAGE = "megatron.core.dist_checkpointing"
_READER = "torch.distributed.checkpoint.filesystem:FileSystemReader."
_TRAINING = "megatron.training.checkpointing:"

_common = around(f"{__name__}.distributed:load_common")

PATCH = Patch(
    "checkpoint_load",
    "Refuses damaged checkpoints before reading, and reads objects that were saved on a GPU.",
    [
        Target(
            f"{_PACKAGE}.strategies.torch:TorchDistLoadShardedStrategy.load"
            "(self, sharded_state_dict, checkpoint_dir, ...)",
            around(f"{__name__}.distributed:load"),
        ),
        # Where each rank reads on its own.
        Target(
            f"{_PACKAGE}.serialization:load(sharded_state_dict, checkpoint_dir, ...)",
            around(f"{__name__}.distributed:load_without_exchange"),
            since="0.18",
            shared=True,
        ),
        # Where the common state is one more object among the others.
        Target(
            f"{_PACKAGE}.serialization:load_common_state_dict(checkpoint_dir, ...)",
            around(f"{__name__}.distributed:load_common_state_dict"),
            since="0.19",
        ),
        Target(
            f"{_PACKAGE}.strategies.common:TorchCommonLoadStrategy.load_common"
            "(self, checkpoint_dir)",
            _common,
            until="0.16",
        ),
        Target(f"{_PACKAGE}.strategies.common:load_common(checkpoint_dir)", _common, since="0.17"),
        Target(
            f"{_PACKAGE}.core:maybe_load_config(checkpoint_dir)",
            around(f"{__name__}.distributed:maybe_load_config"),
        ),
        Target(
            f"{_READER}read_metadata(self, ...)", around(f"{__name__}.distributed:read_metadata")
        ),
        Target(
            f"{_READER}prepare_local_plan(self, plan)",
            around(f"{__name__}.distributed:prepare_local_plan"),
        ),
        Target(
            f"{_TRAINING}_load_base_checkpoint(load_dir, args, rank0, ...)",
            around(f"{__name__}.training_load:load_base_checkpoint"),
            shared=True,
        ),
        Target(
            f"{_TRAINING}read_metadata(tracker_filename)",
            around(f"{__name__}.training_load:read_metadata"),
        ),
        Target(
            f"{_TRAINING}load_checkpoint",
            around(f"{__name__}.training_load:load_checkpoint"),
            until="0.20",
            shared=True,
        ),
        Target(
            f"{_TRAINING}_resolve_load_iteration(load_dir, ckpt_step)",
            around(f"{__name__}.training_load:resolve_load_iteration"),
            since="0.21",
        ),
    ],
    after=["torch_fsdp2", "tp_2d"],
    fix=Fix([], "Up to 0.20, --ckpt-step in the torch format mixes two checkpoints."),
)
