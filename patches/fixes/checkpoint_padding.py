"""From 0.15 to 0.19, the ``fully_reshardable`` format gathers the optimizer's state without the
padding at the end of each gradient bucket, but cuts it up by offsets that count that padding. Every
parameter behind a padded bucket is then saved with its neighbour's values, in silence.
"""

import contextlib
import itertools
from typing import Any

from npu_adapter.patching import Fix, Original, Patch, Target, around, swapped

PATCH = Patch(
    "checkpoint_padding",
    "Saves the right fully_reshardable optimizer state when gradient buckets are padded.",
    [
        Target(
            "megatron.core.optimizer.distrib_optimizer:"
            "DistributedOptimizer.sharded_param_state_fully_reshardable"
            "(self, model_sharded_state_dict, ...)",
            around(f"{__name__}:with_unpadded_offsets"),
            since="0.15",
            until="0.19",
        )
    ],
    fix=Fix(
        ["cf125d2d0a"], "With padded buckets, `fully_reshardable` saves the wrong optimizer state."
    ),
)


def with_unpadded_offsets(original: Original, self: Any, *args: Any, **kwargs: Any) -> Any:
    with contextlib.ExitStack() as stack:
        for buffer in self.buffers:
            stack.enter_context(swapped(buffer, param_index_map=_unpadded_offsets(buffer)))
        return original(self, *args, **kwargs)


def _unpadded_offsets(buffer: Any) -> dict[Any, tuple[int, int, int]]:
    paddings = (bucket.grad_data.numel() - bucket.numel_unpadded for bucket in buffer.buckets)
    before = [0, *itertools.accumulate(paddings)]
    return {
        param: (start - before[bucket], end - before[bucket], bucket)
        for param, (start, end, bucket) in buffer.param_index_map.items()
    }
