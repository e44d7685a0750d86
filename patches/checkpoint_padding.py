"""From 0.15 to 0.19, the ``fully_reshardable`` format gathers the optimizer's state without the
padding at the end of each gradient bucket, but cuts it up by offsets that count that padding. Every
parameter behind a padded bucket is then saved with its neighbour's values, in silence.

Retire it with Megatron 0.19.
"""

import functools
import itertools
from typing import Any

from npu_adapter.patch import Patch, Target


def _unpadded_offsets(buffer: Any) -> dict[Any, tuple[int, int, int]]:
    paddings = (bucket.grad_data.numel() - bucket.numel_unpadded for bucket in buffer.buckets)
    before = [0, *itertools.accumulate(paddings)]
    return {
        param: (start - before[bucket], end - before[bucket], bucket)
        for param, (start, end, bucket) in buffer.param_index_map.items()
    }


def _with_unpadded_offsets(original: Any) -> Any:
    @functools.wraps(original)
    def sharded_param_state_fully_reshardable(self: Any, *args: Any, **kwargs: Any) -> Any:
        offsets = [(buffer, buffer.param_index_map) for buffer in self.buffers]
        try:
            for buffer in self.buffers:
                buffer.param_index_map = _unpadded_offsets(buffer)
            return original(self, *args, **kwargs)
        finally:
            for buffer, padded in offsets:
                buffer.param_index_map = padded

    return sharded_param_state_fully_reshardable


PATCH = Patch(
    "checkpoint_padding",
    "Saves the right fully_reshardable optimizer state when gradient buckets are padded.",
    [
        Target(
            "megatron.core.optimizer.distrib_optimizer:"
            "DistributedOptimizer.sharded_param_state_fully_reshardable",
            _with_unpadded_offsets,
            parameters=["self", "model_sharded_state_dict", ...],
            since="0.15",
            until="0.19",
        )
    ],
)
