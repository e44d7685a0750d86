"""The TransformerEngine spec keeps most norms inside its linears, and the local one beside them.
Megatron reconciles the names only in distributed checkpoints of dense models: not for MoE, MLA,
``_extra_state`` or plain state dicts. Loading here finds a weight under either name, and refuses
an optimizer's state that is saved by position, in the other spec's order.

Retire it when both specs save under the same keys.
"""

from npu_adapter.patching import Patch, Target, around

PATCH = Patch(
    "spec_checkpoints",
    "Loads checkpoints of the TransformerEngine spec into the local one, and the reverse.",
    [
        Target(
            "megatron.core.dist_checkpointing.serialization:"
            "load(sharded_state_dict, checkpoint_dir, ...)",
            around(f"{__name__}.other_spec:load"),
        ),
        Target(
            "megatron.core.models.common.language_module.language_module:"
            "LanguageModule._load_from_state_dict",
            around(f"{__name__}.other_spec:load_from_state_dict"),
        ),
        *(
            Target(
                f"megatron.core.optimizer.optimizer:{owner}.load_state_dict(self, state_dict)",
                around(f"{__name__}.positions:load_numbered"),
            )
            for owner in ("FP32Optimizer", "Float16OptimizerWithFloat16Params")
        ),
        Target(
            "megatron.core.optimizer.distrib_optimizer:"
            "DistributedOptimizer.load_parameter_state_from_dp_zero(self, state_dict, ...)",
            around(f"{__name__}.positions:load_gathered"),
        ),
    ],
    shared=True,
    since="0.13",
    after=["checkpoint_load", "optimizer_state"],
)
