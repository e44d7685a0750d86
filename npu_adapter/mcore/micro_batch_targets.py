"""The targets of `micro_batch`. Each is wrapped once, for all patches that derive from inputs."""

from npu_adapter.patching.patch import Hook
from npu_adapter.patching.wrap import around, deferred

_checkpoint = around("npu_adapter.mcore.micro_batch:checkpoint")

MICRO_BATCH = [
    # Not forward, which frameworks override.
    Hook(
        "megatron.core.transformer.module:MegatronModule.__call__",
        deferred("npu_adapter.mcore.micro_batch:starting_outermost"),
    ),
    Hook(
        "megatron.core.transformer.transformer_block:TransformerBlock.__call__",
        around("npu_adapter.mcore.micro_batch:call_block"),
    ),
    Hook("<recomputation>:CheckpointFunction.forward(ctx, run_function, ...)", _checkpoint),
    Hook(
        "<recomputation>:CheckpointWithoutOutput.checkpoint(self, run_function, ...)", _checkpoint
    ),
]
