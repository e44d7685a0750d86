"""Without Apex, Megatron takes the gradient norm with a sync for each tensor, clips and copies
tensor by tensor, and steps with torch's foreach Adam, which makes eight passes and a copy of the
second moment. The first three move to the foreach kernels, and AdamW to the NPU's fused kernel.

Retire it when Megatron's fallbacks use foreach operators and a fused Adam.
"""

from npu_adapter.patching import Patch, Target, around, instead

PATCH = Patch(
    "optimizer_step",
    "Steps AdamW on the fused kernel, and takes the norm and clips on foreach kernels.",
    [
        Target(
            "megatron.core.utils:"
            "local_multi_tensor_l2_norm(chunk_size, noop_flag, tensor_lists, per_tensor, args)",
            instead(f"{__name__}.logic:l2_norm"),
        ),
        Target(
            "megatron.core.utils:"
            "local_multi_tensor_scale(chunk_size, noop_flag, tensor_lists, scale)",
            instead(f"{__name__}.logic:scale"),
        ),
        Target(
            "megatron.core.optimizer.optimizer:"
            "_multi_tensor_copy_this_to_that(this, that, overflow_buf)",
            instead(f"{__name__}.logic:copy"),
        ),
        Target(
            "megatron.core.optimizer:_get_megatron_optimizer_based_on_param_groups"
            "(config, model_chunks, param_groups, ...)",
            around("npu_adapter.mcore.optimizer.fused_adam:with_fused_adam"),
            shared=True,
        ),
    ],
    silences=["Transformer Engine and Apex are not installed. Falling back"],
    operators=["_fused_adamw_"],
)
