"""The targets of `micro_batch`. Each is wrapped once, for all patches that derive from inputs."""

from npu_adapter.patching.patch import Hook
from npu_adapter.patching.wrap import around

MICRO_BATCH = [
    # Not forward, which frameworks override.
    Hook(
        "megatron.core.transformer.module:MegatronModule.__call__",
        around("npu_adapter.mcore.micro_batch:call_module"),
        shared=True,
    ),
    Hook(
        "megatron.core.transformer.transformer_block:TransformerBlock.__call__",
        around("npu_adapter.mcore.micro_batch:call_block"),
        shared=True,
    ),
    *(
        Hook(
            f"megatron.core.{module}:{method}",
            around("npu_adapter.mcore.micro_batch:checkpoint"),
            parameters=[owner, "run_function", ...],
            since=since,
            until=until,
            shared=True,
        )
        for module, since, until in [
            ("tensor_parallel.random", None, "0.20"),
            ("activation_policy.recompute.checkpointing", "0.21", None),
        ]
        for method, owner in [
            ("CheckpointFunction.forward", "ctx"),
            ("CheckpointWithoutOutput.checkpoint", "self"),
        ]
    ),
]
