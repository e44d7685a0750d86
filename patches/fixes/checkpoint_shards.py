"""Up to 0.17, --ckpt-format torch is written only by the first rank of each expert data-parallel
group. Where tensor parallelism spans more ranks than the experts do, some shards have no such rank.
They are never written, and the save reports success.
"""

from typing import Any

from npu_adapter.patching import Fix, Original, Overlay, Patch, Target, around, swapped

PATCH = Patch(
    "checkpoint_shards",
    "Writes every shard of the torch format when the experts are split less than the other layers.",
    [
        Target(
            "megatron.training.checkpointing:save_checkpoint(iteration, model, ...)",
            around(f"{__name__}:save_checkpoint"),
            until="0.17",
            shared=True,
        )
    ],
    after=["checkpoint_save"],
    fix=Fix(["#4678"], None),
)


def save_checkpoint(original: Original, *args: Any, **kwargs: Any) -> Any:
    from megatron.training import checkpointing

    ranks = checkpointing.mpu

    def unless_first() -> int:
        """The first rank of either kind counts as first."""
        return ranks.get_expert_data_parallel_rank() and ranks.get_data_parallel_rank()

    with swapped(checkpointing, mpu=Overlay(ranks, get_expert_data_parallel_rank=unless_first)):
        return original(*args, **kwargs)
