"""From 0.17, Megatron saves asynchronously through nvidia-resiliency-ext, which drives CUDA itself.
Up to 0.19 Megatron's own writer is still there and makes the same files, so it is used instead.
For the formats that it cannot write, and in later releases, the adapter's is used.

Retire it when nvidia-resiliency-ext runs on other accelerators.
"""

from npu_adapter.mcore.options.conditions import since
from npu_adapter.mcore.options.declarations import Refusal
from npu_adapter.patching import Patch, Target, around, constant, returning

_STRATEGIES = "megatron.core.dist_checkpointing.strategies.torch:"
_TRAINING = "megatron.training."
_HAS_WRITER = "has_nvrx_checkpointing_async_support"

_ours = around(f"{__name__}.logic:unless_nvidias_is_installed")

PATCH = Patch(
    "checkpoint_async",
    "Saves asynchronously without nvidia-resiliency-ext.",
    [
        Target(
            f"{_STRATEGIES}get_async_strategy(async_strategy, module)",
            around(f"{__name__}.logic:get_async_strategy"),
            until="0.19",
        ),
        Target(
            f"{_TRAINING}checkpointing:get_async_strategy",
            around(f"{__name__}.logic:strategy_for_dtensors"),
            until="0.19",
        ),
        Target(
            f"{_TRAINING}async_utils:get_save_and_finalize_callbacks"
            "(writer, save_state_dict_ret, ...)",
            around(f"{__name__}.logic:request_for_dtensors"),
            until="0.19",
        ),
        Target(f"{_TRAINING}utils:{_HAS_WRITER}", returning(True)),
        Target(f"{_STRATEGIES}HAVE_NVRX", constant(True), since="0.20"),
        Target(f"{_STRATEGIES}TorchDistSaveShardedStrategy.async_save", _ours, since="0.20"),
        Target(f"{_TRAINING}async_utils:init_persistent_async_worker", _ours, since="0.20"),
    ],
    since="0.17",
    needs=["checkpoint_writer"],
    when_off=[Refusal("async_save", only_if=since("0.17"))],
)
