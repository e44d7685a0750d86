"""Grouped experts register each bias right after its weight, as TransformerEngine does. Earlier
versions of the adapter registered all weights first, and some formats save the optimizer's state
by position. Such a state is recognised from the checkpoint itself, and put in today's order.

Retire it when no such checkpoint is left to resume.
"""

from npu_adapter.patching import Patch, Target, around

_DISTRIBUTED = "megatron.core.optimizer.distrib_optimizer:DistributedOptimizer"

PATCH = Patch(
    "expert_order",
    "Resumes from checkpoints in which grouped experts have all weights before their biases.",
    [
        Target(
            f"{_DISTRIBUTED}.sharded_param_state_dp_reshardable"
            "(self, model_sharded_state_dict, is_loading, ...)",
            around(f"{__name__}.buckets:mark_template"),
            since="0.15",
        ),
        Target(
            "megatron.core.dist_checkpointing.serialization:"
            "load(sharded_state_dict, checkpoint_dir, ...)",
            around(f"{__name__}.buckets:load"),
            since="0.15",
        ),
        Target(
            f"{_DISTRIBUTED}.load_parameter_state_from_dp_zero(self, state_dict, ...)",
            around(f"{__name__}.gathered:load"),
        ),
        *(
            Target(
                f"megatron.core.optimizer.optimizer:{owner}.load_state_dict(self, state_dict)",
                around(f"{__name__}.numbered:load"),
            )
            for owner in ("FP32Optimizer", "Float16OptimizerWithFloat16Params")
        ),
    ],
    since="0.13",
    shared=True,
    after=["optimizer_state", "spec_checkpoints"],
    feature=["npu_adapter.mcore.optimizer.expert_order:announce"],
)
