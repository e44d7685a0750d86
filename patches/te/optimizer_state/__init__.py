"""Without TransformerEngine and Apex, Megatron steps with torch's Adam, and its checkpoint code
does not fit that. A new distributed optimizer cannot even ask for its state. Once loaded, all
parameters share one step counter, which then races ahead. Groups with equal keys get each other's
learning rates, and the offloading optimizer moves all its state to the host. A state that does not
fit shows only once the weights are overwritten, and ``fsdp_dtensor`` lacks the loss scale.

What is saved stays in Megatron's format. Retire it when Megatron resumes with torch's optimizers.
"""

from npu_adapter.patching import Patch, Target, around, instead

_BASE = "megatron.core.optimizer.optimizer:"
_DISTRIBUTED = "megatron.core.optimizer.distrib_optimizer:DistributedOptimizer"
_OFFLOADING = "megatron.core.optimizer.cpu_offloading.hybrid_optimizer:HybridDeviceOptimizer"

PATCH = Patch(
    "optimizer_state",
    "Makes Megatron's optimizers resume exactly with torch's Adam, in every checkpoint format.",
    [
        Target(f"{_DISTRIBUTED}.state_dict(self)", around(f"{__name__}.logic:state_dict")),
        Target(
            f"{_DISTRIBUTED}.sharded_state_dict(self, model_sharded_state_dict, is_loading, ...)",
            around(f"{__name__}.logic:sharded_state_dict"),
        ),
        Target(
            f"{_DISTRIBUTED}.load_state_dict(self, state_dict)",
            around(f"{__name__}.logic:load_state_dict"),
        ),
        Target(
            f"{_DISTRIBUTED}._get_main_param_and_optimizer_states(self, model_param)",
            around(f"{__name__}.logic:get_shard"),
        ),
        Target(
            f"{_DISTRIBUTED}._set_main_param_and_optimizer_states(self, model_param, ...)",
            around(f"{__name__}.logic:set_shard"),
        ),
        Target(
            f"{_DISTRIBUTED}.get_parameter_state_dp_zero(self, ...)",
            around(f"{__name__}.logic:gather_parameter_state"),
        ),
        Target(
            f"{_DISTRIBUTED}.load_parameter_state_from_dp_zero(self, state_dict, ...)",
            around(f"{__name__}.logic:scatter_parameter_state"),
            shared=True,
        ),
        Target(
            f"{_DISTRIBUTED}.load_parameter_state(self, filename, update_legacy_format)",
            around(f"{__name__}.logic:load_parameter_state"),
        ),
        *(
            Target(
                f"{_BASE}{owner}.sharded_state_dict"
                "(self, model_sharded_state_dict, is_loading, ...)",
                around(f"{__name__}.replicated:sharded_state_dict"),
            )
            for owner in ("FP32Optimizer", "Float16OptimizerWithFloat16Params")
        ),
        *(
            Target(
                f"{_BASE}{owner}.load_state_dict(self, state_dict)",
                around(f"{__name__}.replicated:load_state_dict"),
                shared=True,
            )
            for owner in ("FP32Optimizer", "Float16OptimizerWithFloat16Params")
        ),
        Target(
            f"{_BASE}ChainedOptimizer.load_state_dict(self, state_dict)",
            around(f"{__name__}.replicated:load_chain"),
            shared=True,
        ),
        Target(
            f"{_BASE}ChainedOptimizer.load_parameter_state(self, filename, update_legacy_format)",
            around(f"{__name__}.logic:load_parameter_state"),
        ),
        Target(
            f"{_BASE}MegatronOptimizer._filter_and_reorder_param_groups"
            "(current_groups, state_dict_groups)",
            around(f"{__name__}.replicated:reorder_groups"),
            since="0.13",
        ),
        Target(
            f"{_OFFLOADING}._move_new_state_to_right_device(self)",
            instead("npu_adapter.mcore.optimizer.torch_state:place_offloaded_state"),
        ),
        Target(
            f"{_OFFLOADING}._update_fp32_params_by_new_state(self)",
            instead("npu_adapter.mcore.optimizer.torch_state:adopt_master_weights"),
        ),
        Target(
            "megatron.core.optimizer.grad_scaler:DynamicGradScaler.state_dict(self)",
            around(f"{__name__}.replicated:loss_scale_state"),
        ),
        Target(
            "torch.distributed.checkpoint.default_planner:"
            "DefaultLoadPlanner.set_up_planner(self, state_dict, metadata, ...)",
            around(f"{__name__}.loss_scale:set_up_planner"),
        ),
        Target(
            "megatron.core.dist_checkpointing.serialization:"
            "load(sharded_state_dict, checkpoint_dir, ...)",
            around(f"{__name__}.precheck:load"),
            shared=True,
        ),
        Target(
            "megatron.training.checkpointing:load_checkpoint",
            around(f"{__name__}.precheck:load_checkpoint"),
            shared=True,
        ),
    ],
    after=["checkpoint_load", "torch_fsdp2"],
)
