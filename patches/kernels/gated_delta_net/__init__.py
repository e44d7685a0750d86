"""Megatron's gated delta net (Qwen3-Next, Qwen3.5) needs flash-linear-attention's Triton kernels,
and torch_npu has none that can train it. Chunked forms on matmuls take their place. The layer also
gets what some releases lack: packed sequences and generation.

Retire it when torch_npu can train the gated delta rule, and Megatron lets a backend register it.
"""

from npu_adapter.mcore.options.conditions import absent, not_given
from npu_adapter.mcore.options.declarations import Refusal, SpeedOnly
from npu_adapter.patching import Patch, Target, around, constant, instead

_GDN = "megatron.core.ssm.gated_delta_net.gdn"

_RULE = instead("npu_adapter.ops.ssm.gated_delta_rule:chunk_gated_delta_rule")
_CONVOLUTION = instead("npu_adapter.ops.ssm.convolution:causal_conv1d")
_KERNELS = {
    "HAVE_FLA": constant(True),
    "l2norm": instead("npu_adapter.ops.ssm.gated_delta_rule:l2norm"),
    "chunk_gated_delta_rule": _RULE,
}
_BEFORE_0_18 = {
    "causal_conv1d_fn": "npu_adapter.ops.ssm.convolution:causal_conv1d_fn",
    "tensor_a2a_cp2hp": f"{__name__}.all_to_all:tensor_a2a_cp2hp",
    "tensor_a2a_hp2cp": f"{__name__}.all_to_all:tensor_a2a_hp2cp",
}
_GENERATION_SINCE_0_21 = [
    "npu_adapter.ops.ssm.convolution:causal_conv1d_update",
    "npu_adapter.ops.ssm.convolution:causal_conv1d_varlen_fn",
    "npu_adapter.ops.ssm.convolution:causal_conv1d_varlen_carry_states",
]

PATCH = Patch(
    "gated_delta_net",
    "Trains and runs the gated delta net of Qwen3-Next and Qwen3.5 in chunks, on matmuls.",
    [
        *(
            Target(f"<gdn_kernels>:{name}", wrap, until="0.18", create=True)
            for name, wrap in _KERNELS.items()
        ),
        *(Target(f"<gdn_kernels>:{name}", wrap, since="0.19") for name, wrap in _KERNELS.items()),
        *(
            Target(f"<gdn_kernels>:{name}", instead(path), until="0.17", create=True)
            for name, path in _BEFORE_0_18.items()
        ),
        Target("<gdn_kernels>:causal_conv1d", _CONVOLUTION, since="0.18"),
        Target(
            "<GatedDeltaNet>.forward(self, hidden_states, attention_mask, ...)",
            around(f"{__name__}.logic:forward"),
        ),
        Target(f"{_GDN}:fused_recurrent_gated_delta_rule", _RULE, since="0.20", until="0.20"),
        Target(
            f"{_GDN}:causal_conv1d_update",
            instead("npu_adapter.ops.ssm.convolution:update_cache"),
            since="0.20",
            until="0.20",
        ),
        *(
            Target(f"{_GDN}:{path.partition(':')[2]}", instead(path), since="0.21")
            for path in _GENERATION_SINCE_0_21
        ),
        Target(
            f"{_GDN}:fused_recurrent_gated_delta_rule_update",
            instead("npu_adapter.ops.ssm.gated_delta_rule:update_slots"),
            since="0.21",
        ),
        Target(
            f"{_GDN}:chunk_gated_delta_product_varlen",
            instead(f"{__name__}.logic:prefill_slots"),
            since="0.21",
        ),
    ],
    options=[
        SpeedOnly(
            "gdn_kernel_backend",
            "the chunked form on matmuls runs instead",
            values=["transformer_engine"],
            becomes="fla",
        ),
        Refusal(
            "experimental_attention_variant",
            "GDN2 has no chunked form on an NPU; add --deterministic-mode for Megatron's own",
            values=["gdn2"],
            only_if=not_given("deterministic_mode"),
        ),
    ],
    feature=["npu_adapter.ops.ssm.gated_delta_rule:chunk_gated_delta_rule"],
    when_off=[
        Refusal(
            "experimental_attention_variant",
            values=["gated_delta_net", "gdn"],
            only_if=absent("fla", "flash-linear-attention"),
        )
    ],
)
