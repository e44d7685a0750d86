"""Under tensor parallelism Megatron's embedding assigns through boolean masks, for which an NPU's
host waits. Here they are fills. From 0.20, gradient accumulation fusion sends the embedding's
gradient to a Triton kernel. Here autograd computes it, as in the releases before.

Retire it when the layer needs neither.
"""

from typing import Any

from npu_adapter.mcore.options.conditions import since
from npu_adapter.mcore.options.declarations import SpeedOnly
from npu_adapter.patching import Original, Patch, Target, around, returning

PATCH = Patch(
    "embedding",
    "Masks other shards' tokens without a host sync, and computes the gradient without Triton.",
    [
        Target(
            "megatron.core.tensor_parallel.layers:VocabParallelEmbedding.forward(self, input_)",
            around(f"{__name__}:forward"),
            shared=True,
        ),
        Target(
            "megatron.core.tensor_parallel.layers:"
            "VocabParallelEmbedding._fuse_wgrad_accumulation(self, weight)",
            returning(False),
            since="0.20",
        ),
    ],
    when_off=[
        SpeedOnly(
            "gradient_accumulation_fusion",
            "weight gradients are added after the matmul",
            resets={"defer_embedding_wgrad_compute": False},
            only_if=since("0.20"),
        )
    ],
)


def forward(original: Original, self: Any, *args: Any, **kwargs: Any) -> Any:
    from npu_adapter.ops.masked_writes import MaskedFills

    if not self.weight.is_npu:
        return original(self, *args, **kwargs)
    with MaskedFills():
        return original(self, *args, **kwargs)
