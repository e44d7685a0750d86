"""From 0.17, Megatron saves asynchronously through nvidia-resiliency-ext, which drives CUDA itself.
Up to 0.19 Megatron's own writer is still there and makes the same files, so it is used instead.
Later releases have no other, and the job is refused as it starts rather than at its first save.

Retire it when nvidia-resiliency-ext runs on other accelerators.
"""

from npu_adapter.patching.patch import Patch, Target
from npu_adapter.patching.wrap import around

_STRATEGIES = "megatron.core.dist_checkpointing.strategies.torch:"
_refuse = around("npu_adapter.mcore.saving.async_strategy:refuse")

PATCH = Patch(
    "checkpoint_async",
    "Saves asynchronously with Megatron's own writer, or refuses where the release has none.",
    [
        Target(
            f"{_STRATEGIES}get_async_strategy",
            around("npu_adapter.mcore.saving.async_strategy:get_async_strategy"),
            parameters=["async_strategy", "module"],
            since="0.17",
            until="0.19",
        ),
        Target(f"{_STRATEGIES}TorchDistSaveShardedStrategy.async_save", _refuse, since="0.20"),
        Target("megatron.training.async_utils:init_persistent_async_worker", _refuse, since="0.20"),
    ],
)
