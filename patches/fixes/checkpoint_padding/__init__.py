"""From 0.15 to 0.19, the ``fully_reshardable`` format gathers the optimizer's state without the
padding at the end of each gradient bucket, but cuts it up by offsets that count that padding. Every
parameter behind a padded bucket is then saved with its neighbour's values, in silence.

Retire it with Megatron 0.19.
"""

from npu_adapter.patching.patch import Patch, Target
from npu_adapter.patching.wrap import around

PATCH = Patch(
    "checkpoint_padding",
    "Saves the right fully_reshardable optimizer state when gradient buckets are padded.",
    [
        Target(
            "megatron.core.optimizer.distrib_optimizer:"
            "DistributedOptimizer.sharded_param_state_fully_reshardable",
            around(f"{__name__}.logic:with_unpadded_offsets"),
            parameters=["self", "model_sharded_state_dict", ...],
            since="0.15",
            until="0.19",
        )
    ],
)
