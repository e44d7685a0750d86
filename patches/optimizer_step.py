"""Without Apex, Megatron takes the gradient norm with a sync for each tensor, and clips and
copies tensor by tensor. These passes move to the foreach kernels, where torch's Adam already runs.

Adam is not switched to ``fused=True``: the NPU's kernel for that launches twice for each tensor,
and ignores the loss scale and the overflow flag.

Retire it when Megatron's fallbacks use foreach operators.
"""

from npu_adapter.patching.patch import Patch, Target
from npu_adapter.patching.wrap import instead

PATCH = Patch(
    "optimizer_step",
    "Takes the gradient norm, clips and copies weights on foreach kernels, with one sync.",
    [
        Target(
            "megatron.core.utils:local_multi_tensor_l2_norm",
            instead("npu_adapter.mcore.optimizer.optimizer_step:l2_norm"),
            parameters=["chunk_size", "noop_flag", "tensor_lists", "per_tensor", "args"],
        ),
        Target(
            "megatron.core.utils:local_multi_tensor_scale",
            instead("npu_adapter.mcore.optimizer.optimizer_step:scale"),
            parameters=["chunk_size", "noop_flag", "tensor_lists", "scale"],
        ),
        Target(
            "megatron.core.optimizer.optimizer:_multi_tensor_copy_this_to_that",
            instead("npu_adapter.mcore.optimizer.optimizer_step:copy"),
            parameters=["this", "that", "overflow_buf"],
        ),
    ],
    silences=["Transformer Engine and Apex are not installed. Falling back"],
)
