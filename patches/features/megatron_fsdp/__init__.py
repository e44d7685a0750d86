"""Megatron-FSDP counts on TransformerEngine. Without it, gradient accumulation fusion, which is on
by default, is refused, or overwrites the gradients of earlier micro-batches. And torch's Adam keeps
no state for an empty shard, so a save hangs, or takes its step count from a rank that has none.
Nor can an fp32 model with SwiGLU be saved.

Retire it when Megatron-FSDP trains and resumes with Megatron's own linears and torch's Adam.
"""

from npu_adapter.mcore.options.conditions import WITHOUT_TE, given
from npu_adapter.mcore.options.declarations import SpeedOnly
from npu_adapter.patching import Patch, Target, around

_OPTIMIZER = "megatron.core.optimizer.distrib_optimizer:DistributedOptimizer."

PATCH = Patch(
    "megatron_fsdp",
    "Makes Megatron-FSDP train with default flags, save on several ranks and resume exactly.",
    [
        Target(
            "<FullyShardedDataParallel>.__init__(self, config, ddp_config, module, ...)",
            around(f"{__name__}.logic:without_fusion"),
            shared=True,
        ),
        Target(
            f"{_OPTIMIZER}_init_optimizer_states_with_dummy_values(self)",
            around(f"{__name__}.logic:allocate_state"),
        ),
        Target(
            f"{_OPTIMIZER}sharded_param_state_fsdp_dtensor(self, is_loading)",
            around(f"{__name__}.logic:sharded_state"),
        ),
        Target(
            "megatron.training.checkpointing:preprocess_fsdp_dtensor_state_dict",
            around(f"{__name__}.logic:preprocess"),
            since="0.17",
        ),
    ],
    since="0.14",
    options=[
        SpeedOnly(
            "gradient_accumulation_fusion",
            "weight gradients are added to their buffer in a step of their own",
            only_if=given("use_megatron_fsdp") & WITHOUT_TE,
        ),
    ],
)
