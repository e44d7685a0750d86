"""Small faults of Megatron's layers that later releases have fixed. The numbers are those of its
pull requests.

- The sum over tensor-parallel ranks of a strided tensor is thrown away (to 0.18, #5338).
- An attention output gate raises with more ranks than key heads (0.16, #3575).
- ``mla_down_proj_fusion`` raises under tensor parallelism (0.17 and 0.18, #5383).
- Uniform recomputation raises if its chunks do not divide a stage's layers (to 0.16, #3562).
- ``fp32_residual_connection`` ends at the first sum, which is rounded (to 0.16, #3504).
- Upcycling raises with virtual pipeline stages (0.13 to 0.19, #5442).
- The fused activations, and shared experts that overlap, ignore the activation's clamp and offset
  (to 0.19, #5940).

Retire it with Megatron 0.19.
"""

from npu_adapter.mcore.options.conditions import before
from npu_adapter.mcore.options.declarations import CheckConfig, Condition, SpeedOnly
from npu_adapter.patching.patch import Patch, Target
from npu_adapter.patching.wrap import around

_TRANSFORMER = "megatron.core.transformer"

_CLAMPED = Condition(
    "with a clamped or shifted activation",
    lambda s: (
        getattr(s, "activation_func_clamp_value", None) is not None
        or getattr(s, "glu_linear_offset", 0)
    ),
)
_NOT_QUICK_GELU = Condition(
    "other than quick GEGLU",
    lambda s: getattr(getattr(s, "activation_func", None), "__name__", None) != "quick_gelu",
)

PATCH = Patch(
    "layer_fixes",
    "Fixes older releases' output gates, fused MLA, fp32 residuals, clamps and more.",
    [
        Target(
            "megatron.core.tensor_parallel.mappings:_reduce",
            around(f"{__name__}.logic:reduce"),
            parameters=["input_", ...],
            until="0.18",
        ),
        Target(
            f"{_TRANSFORMER}.attention:SelfAttention.get_query_key_value_tensors",
            around(f"{__name__}.logic:with_own_gates"),
            parameters=["self", "hidden_states", ...],
            since="0.16",
            until="0.16",
        ),
        Target(
            f"{_TRANSFORMER}.multi_latent_attention:FusedMLASelfAttention._qkv_down_projection",
            around(f"{__name__}.logic:fused_down_projection"),
            parameters=["self", "hidden_states"],
            since="0.17",
            until="0.18",
        ),
        Target(
            f"{_TRANSFORMER}.transformer_block:TransformerBlock._checkpointed_forward",
            around(f"{__name__}.logic:recompute_in_chunks"),
            parameters=["self", "hidden_states", ...],
            until="0.16",
        ),
        Target(
            f"{_TRANSFORMER}.moe.upcycling_utils:upcycle_state_dict",
            around(f"{__name__}.logic:upcycle_each_chunk"),
            parameters=["moe_model", "dense_model"],
            since="0.13",
            until="0.19",
        ),
        Target(
            "megatron.core.fusions.fused_bias_dropout:_bias_dropout_add_func",
            around(f"{__name__}.logic:add_in_fp32"),
            parameters=["x_with_bias", "residual", "prob", "training"],
            until="0.16",
        ),
    ],
    options=[
        CheckConfig(f"{__name__}.logic:send_residual_in_fp32"),
        SpeedOnly(
            "bias_activation_fusion",
            "the activation runs step by step",
            only_if=_CLAMPED & _NOT_QUICK_GELU & before("0.20"),
        ),
        SpeedOnly(
            "moe_shared_expert_overlap",
            "the shared experts run before the others",
            only_if=_CLAMPED & before("0.20"),
        ),
    ],
)
