"""Up to 0.17, --ckpt-format torch is written only by the first rank of each expert data-parallel
group. Where tensor parallelism spans more ranks than the experts do, some shards have no such rank.
They are never written, and the save reports success.
"""

from npu_adapter.patching import Fix, Patch, Target, around

PATCH = Patch(
    "checkpoint_shards",
    "Writes every shard of the torch format when the experts are split less than the other layers.",
    [
        Target(
            "megatron.training.checkpointing:save_checkpoint(iteration, model, ...)",
            around(f"{__name__}.logic:save_checkpoint"),
            until="0.17",
            shared=True,
        )
    ],
    after=["checkpoint_save"],
    fix=Fix(["#4678"], None),
)
