"""Megatron fuses SwiGLU with ``torch.compile`` or Triton, and runs it op by op without them. Here
it is ``npu_swiglu``, whether or not the config sets ``bias_activation_fusion``. So is the
clamped quick GEGLU of gpt-oss's experts.

Retire it when Megatron lets a backend register its activations.
"""

from npu_adapter.patching import Patch, Target, around

_FUSION = "megatron.core.fusions.fused_bias_swiglu"
_EXPERTS = "megatron.core.transformer.moe.experts"
_with_fusion = around(f"{__name__}.logic:with_fusion")

PATCH = Patch(
    "swiglu",
    "Runs the SwiGLU of dense MLPs, experts and shared experts on npu_swiglu.",
    [
        Target(
            f"{_FUSION}:bias_swiglu_impl(input, bias, ...)",
            around(f"{__name__}.logic:bias_swiglu_impl"),
        ),
        Target(
            f"{_FUSION}:weighted_bias_swiglu_impl(input, bias, weights, ...)",
            around(f"{__name__}.logic:weighted_bias_swiglu_impl"),
        ),
        Target(
            "megatron.core.fusions.fused_bias_geglu:weighted_bias_quick_geglu_impl"
            "(input, bias, weights, fp8_input_store, linear_offset, clamp_value)",
            around(f"{__name__}.logic:weighted_bias_quick_geglu_impl"),
            since="0.15",
            shared=True,
        ),
        Target("megatron.core.transformer.mlp:MLP.forward", _with_fusion, shared=True),
        Target(
            "megatron.core.transformer.moe.shared_experts:"
            "SharedExpertMLP.linear_fc1_forward_and_act",
            _with_fusion,
            shared=True,
        ),
        Target(f"{_EXPERTS}:TEGroupedMLP.forward", _with_fusion, shared=True),
        Target(
            f"{_EXPERTS}:GroupedMLP.__init__",
            around(f"{__name__}.logic:init_legacy_experts"),
            until="0.16",
            shared=True,
        ),
    ],
    operators=["npu_swiglu", "npu_swiglu_backward", "npu_moe_token_unpermute_grad"],
)
