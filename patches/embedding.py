"""Megatron builds the embedding's gradient as a whole table in each micro-batch, and then adds it
to ``main_grad``. Under gradient accumulation fusion this patch adds the tokens' rows alone. It also
turns the layer's assignments through boolean masks, for which an NPU's host waits, into fills.
Megatron's own route by rows, from 0.20, is a Triton kernel, and builds the table without it.

Retire it when that route needs no Triton.
"""

from npu_adapter.patching.patch import Patch, Target
from npu_adapter.patching.wrap import around, returning

PATCH = Patch(
    "embedding",
    "Adds the embedding's gradient to main_grad by rows, and masks tokens without a host sync.",
    [
        Target(
            "megatron.core.tensor_parallel.layers:VocabParallelEmbedding.forward",
            around("npu_adapter.mcore.layers.embedding:forward"),
            parameters=["self", "input_"],
        ),
        Target(
            "megatron.core.tensor_parallel.layers:VocabParallelEmbedding._fuse_wgrad_accumulation",
            returning(False),
            parameters=["self", "weight"],
            since="0.20",
        ),
        Target(
            "megatron.core.distributed.distributed_data_parallel:"
            "DistributedDataParallel._make_backward_post_hook",
            around("npu_adapter.mcore.layers.embedding:make_backward_post_hook"),
            parameters=["self", "param"],
        ),
    ],
    feature=["npu_adapter.ops.embedding:embedding"],
)
