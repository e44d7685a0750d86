"""Megatron-Bridge cannot be imported without TransformerEngine, whose classes it derives from and
tests against, and whose version it reads. It gets a private stand-in, under which it builds our
layers. Its per-expert LoRA runs on ``npu_grouped_matmul``, and the adapters that experts share
keep their gradient where Bridge's hook can sum it.

Retire it when Megatron-Bridge imports without TransformerEngine.
"""

from npu_adapter.mcore.te.installed import ANY_VERSION
from npu_adapter.patching import Framework, Patch, StandIn, Target, around, returning

_BRIDGE = "megatron.bridge"
_PER_EXPERT = f"{_BRIDGE}.peft.utils:GroupedExpertLinearAdapter"

PATCH = Patch(
    "megatron_bridge",
    "Runs Megatron-Bridge's conversions and LoRA without TransformerEngine.",
    [
        Target(
            f"{_PER_EXPERT}._can_use_grouped_mm(self, x)",
            around(f"{__name__}.logic:can_use_grouped_matmul"),
        ),
        Target(
            f"{_PER_EXPERT}._forward_grouped_projection(self, x, weight, m_splits, ...)",
            around(f"{__name__}.logic:grouped_projection"),
        ),
        Target(
            f"{_BRIDGE}.peft.utils:ParallelLinearAdapter._register_shared_expert_grad_sync_hooks"
            "(self)",
            around(f"{__name__}.logic:with_visible_gradients"),
        ),
        Target(
            f"{_BRIDGE}.models.conversion.param_mapping:AutoMapping._detect_parallelism_type"
            "(self, module)",
            around(f"{__name__}.logic:refuse_2d"),
        ),
        # Guards only the cutting of packed batches for context parallelism, which we supply.
        Target(f"{_BRIDGE}.training.gpt_step:is_te_min_version", ANY_VERSION, create=True),
        # Allocates TransformerEngine's buffers for tp_comm_overlap, which our layers do not use.
        Target(
            f"{_BRIDGE}.training.initialize:_initialize_tp_communicators"
            "(model_config, micro_batch_size)",
            returning(None),
        ),
    ],
    framework=Framework(_BRIDGE, "megatron-bridge", oldest="0.5", newest="0.5"),
    stand_ins=[
        StandIn(
            "transformer_engine",
            "npu_adapter.mcore.frameworks.te_stand_in:transformer_engine",
            seen_by=[_BRIDGE],
        ),
        StandIn(
            "transformer_engine_torch",
            "npu_adapter.mcore.frameworks.te_stand_in:transformer_engine_torch",
            seen_by=[_BRIDGE],
        ),
        StandIn(
            "nvidia_resiliency_ext",
            f"{__name__}.logic:nvidia_resiliency_ext",
            seen_by=[f"{_BRIDGE}.training.pretrain"],
        ),
    ],
    needs=["megatron_source", "te_spec"],
)
