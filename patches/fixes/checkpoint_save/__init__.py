"""Megatron writes a checkpoint over the one that its folder holds, and empties the tracker before
it writes the new number. If the save fails, the rest loads as a mixture of the two, or not at all.
Here a save is written aside and then takes effect in one step. Its files get checksums that other
readers pass over.

Retire it when Megatron replaces a checkpoint in one step.
"""

from collections.abc import Callable
from typing import Any

from npu_adapter.mcore.options.declarations import Condition, Refusal
from npu_adapter.patching import Fix, Patch, Target, around


def _saves_split_experts(args: Any) -> bool:
    ranks = args.expert_tensor_parallel_size or args.tensor_model_parallel_size
    return bool(args.save and args.num_experts and args.tensor_model_parallel_size % ranks)


def _saves_layer_wise_state(args: Any) -> bool:
    is_split = args.use_distributed_optimizer or args.optimizer.startswith("dist_")
    is_layer_wise = is_split and args.optimizer not in ("adam", "sgd")
    return bool(args.save and is_layer_wise and args.context_parallel_size > 1)


def _shares_a_file(words: str, test: Callable[[Any], bool]) -> Refusal:
    return Refusal(
        "ckpt_format",
        "ranks with different shards would write the same file; use torch_dist",
        values=["torch"],
        only_if=Condition(words, test),
    )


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
    options=[
        _shares_a_file(
            "with `--save` and experts split more than the other layers", _saves_split_experts
        ),
        _shares_a_file(
            "with `--save`, context parallelism and a distributed Muon", _saves_layer_wise_state
        ),
    ],
    fix=Fix([], None),
)
