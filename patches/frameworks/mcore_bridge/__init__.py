"""mcore-bridge, which builds ms-swift's models, imports TransformerEngine and FLA, and on an NPU
takes the layers for MindSpeed's. Under tensor parallelism its LoRA adapters then cannot be saved,
and are partly left out of the gradient norm. Its source is translated, it
treats our layers as it treats TransformerEngine's, and its rotary embedding runs on the kernel.

Retire it when mcore-bridge asks the layers what they support.
"""

from npu_adapter.patching import Framework, Patch, StandIn, Target, around, instead, returning

_LAYER = "mcore_bridge.model.modules.transformer_layer:TransformerLayer"
_CONFIG = "mcore_bridge.config.model_config:ModelConfig"
_DELTA_NET = "mcore_bridge.model.modules.gated_delta_net"
_DELTA_NET_KERNELS = [
    "npu_adapter.ops.ssm.convolution:causal_conv1d",
    "npu_adapter.ops.ssm.gated_delta_rule:chunk_gated_delta_rule",
    "npu_adapter.ops.ssm.gated_delta_rule:l2norm",
]

PATCH = Patch(
    "mcore_bridge",
    "Runs mcore-bridge's models and LoRA without MindSpeed or TransformerEngine.",
    [
        Target(
            "mcore_bridge.patcher:_patch_transformer_engine()",
            around(f"{__name__}.logic:only_with_transformer_engine"),
        ),
        # MindSpeed's own options, and its limit of 128 experts on a rank.
        Target(f"{_CONFIG}._augment_mindspeed_defaults(self)", returning(None)),
        Target(f"{_CONFIG}._check_npu(self)", returning(None)),
        Target(
            f"{_LAYER}._patch_apply_rotary_pos_emb(self)",
            around(f"{__name__}.logic:rope_on_the_kernel"),
        ),
        # Also beside flash-linear-attention, whose kernels the fla_* patches turn on.
        *(
            Target(f"{_DELTA_NET}:{path.partition(':')[2]}", instead(path))
            for path in _DELTA_NET_KERNELS
        ),
        Target(
            f"{_DELTA_NET}:GatedDeltaNet.forward(self, hidden_states, ...)",
            around(f"{__name__}.logic:with_sequence_parallel_linears"),
        ),
        Target(
            "mcore_bridge.model.mm_gpts.qwen3_5:"
            "Qwen3_5MoeGatedDeltaNet.forward(self, hidden_states, kwargs)",
            around(f"{__name__}.logic:one_document_at_a_time"),
        ),
        Target(
            "mcore_bridge.utils.safetensors:SafetensorLazyLoader.get_state_dict(self)",
            around(f"{__name__}.fp8_weights:dequantized"),
        ),
        Target("mcore_bridge.tuners.lora:_use_legacy_npu_local_linear()", returning(False)),
        Target(
            "mcore_bridge.tuners.lora:LoraParallelLinear.update_layer(self, adapter_name, ...)",
            around(f"{__name__}.logic:with_adapters_like_the_layer"),
        ),
        Target(
            "mcore_bridge.tuners.lora:LoraParallelLinear.forward(self, x, ...)",
            around(f"{__name__}.logic:with_the_layers_norm_output"),
        ),
        Target(
            "mcore_bridge.tuners.npu_lora:NpuGroupedLoraLinear.__init__(self, num_gemms, ...)",
            around(f"{__name__}.logic:counted_in_the_gradient_norm"),
        ),
        Target(
            "mcore_bridge.tuners.npu_lora:NpuGroupedLoraLinear.forward(self, x, m_splits)",
            around(f"{__name__}.logic:grouped_lora"),
        ),
    ],
    framework=Framework("mcore_bridge", "mcore-bridge", oldest="1.6", newest="1.6"),
    translates=["mcore_bridge"],
    stand_ins=[
        StandIn(
            "transformer_engine",
            "npu_adapter.mcore.frameworks.te_stand_in:transformer_engine",
            seen_by=["mcore_bridge"],
        ),
    ],
    needs=["megatron_source", "te_spec"],
)
