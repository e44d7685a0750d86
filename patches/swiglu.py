"""Megatron fuses SwiGLU with ``torch.compile`` or Triton, and runs it op by op without them. Here
it is ``npu_swiglu``, whether or not the config sets ``bias_activation_fusion``.

Retire it when Megatron lets a backend register its activations.
"""

from npu_adapter.patch import Patch, Target, deferred

_FUSION = "megatron.core.fusions.fused_bias_swiglu"
_EXPERTS = "megatron.core.transformer.moe.experts"
_mlp_method = deferred("npu_adapter.layers.swiglu:wrap_mlp_method")

PATCH = Patch(
    "swiglu",
    "Runs the SwiGLU of dense MLPs, experts and shared experts on npu_swiglu.",
    [
        Target(
            f"{_FUSION}:bias_swiglu_impl",
            deferred("npu_adapter.layers.swiglu:wrap_bias_swiglu"),
            parameters=["input", "bias", ...],
        ),
        Target(
            f"{_FUSION}:weighted_bias_swiglu_impl",
            deferred("npu_adapter.layers.swiglu:wrap_weighted_swiglu"),
            parameters=["input", "bias", "weights", ...],
        ),
        Target("megatron.core.transformer.mlp:MLP.forward", _mlp_method, shared=True),
        Target(
            "megatron.core.transformer.moe.shared_experts:"
            "SharedExpertMLP.linear_fc1_forward_and_act",
            _mlp_method,
            shared=True,
        ),
        Target(f"{_EXPERTS}:TEGroupedMLP.forward", _mlp_method, shared=True),
        Target(
            f"{_EXPERTS}:GroupedMLP.__init__",
            deferred("npu_adapter.layers.swiglu:wrap_legacy_experts"),
            until="0.16",
            shared=True,
        ),
    ],
)
