"""Under tensor parallelism Megatron's embedding assigns through boolean masks, for which an NPU's
host waits. Here they are fills. From 0.20, gradient accumulation fusion sends the embedding's
gradient to a Triton kernel. Here autograd computes it, as in the releases before. Megatron
then adds that whole table to ``main_grad``, and here only the tokens' rows are added.

Retire it when the layer needs none of this.
"""

from typing import Any

from npu_adapter.mcore.options.conditions import since
from npu_adapter.mcore.options.declarations import SpeedOnly
from npu_adapter.patching import Original, Patch, Target, around, returning, swapped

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
        Target(
            "megatron.core.distributed.distributed_data_parallel:"
            "DistributedDataParallel._make_backward_post_hook(self, param, ...)",
            around(f"{__name__}:make_hook"),
            shared=True,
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
    from npu_adapter.ops.embedding import NotedLookups

    if not self.weight.is_npu:
        return original(self, *args, **kwargs)
    with NotedLookups():
        return original(self, *args, **kwargs)


def make_hook(original: Original, self: Any, param: Any, *args: Any, **kwargs: Any) -> Any:
    from npu_adapter.ops.embedding import add_rows
    from npu_adapter.torch_compat import has_gradient_hooks

    stock = original(self, param, *args, **kwargs)
    if not getattr(param, "is_embedding_or_output_parameter", False):
        return stock

    def hook(*unused: Any) -> Any:
        if (
            param.grad is None
            or param not in self.param_to_bucket_group
            or param.grad_added_to_main_grad
            or has_gradient_hooks(param)  # They could write to other rows through ``data``.
            or not add_rows(param.grad, param.main_grad)
        ):
            return stock(*unused)
        with swapped(param, grad_added_to_main_grad=True, zero_out_wgrad=False):
            return stock(*unused)

    return hook
