"""Megatron's dynamic engine reaches for CUDA graphs, FlashInfer, unified memory, NVLink's buffers
and Triton. All of them change only speed, so each falls back to its plain form. What the engine
cannot do at all is refused when it is built, and not in its first step. Top-p sampling scatters
its mask as bytes, which keeps it off the AI CPU.

Retire each part when Megatron chooses the plain form by itself on another device.
"""

from npu_adapter.patching import Patch, Target, around, instead, returning

_INFERENCE = "megatron.core.inference"
_SPECULATION = f"{_INFERENCE}.text_generation_controllers.mtp_utils_triton"

PATCH = Patch(
    "generation",
    "Runs Megatron's inference engines without CUDA graphs, FlashInfer, NVLink and Triton.",
    [
        Target(
            "<DynamicInferenceEngine>.__init__",
            around(f"{__name__}.settings:refuse_engine"),
            until="0.12",
        ),
        Target(
            "<DynamicInferenceEngine>.__init__(self, controller, context, ...)",
            around(f"{__name__}.settings:init_engine"),
            since="0.13",
        ),
        Target(
            f"{_INFERENCE}.contexts.dynamic_context:DynamicInferenceContext.__init__",
            around(f"{__name__}.settings:init_context"),
            since="0.14",
        ),
        Target(
            f"{_INFERENCE}.engines.static_engine:StaticInferenceEngine.__init__"
            "(self, text_generation_controller, ...)",
            around(f"{__name__}.settings:init_static_engine"),
            shared=True,
        ),
        Target(
            f"{_INFERENCE}.config:InferenceConfig.__post_init__",
            around(f"{__name__}.settings:check_inference_config"),
            since="0.18",
        ),
        # The context allocates these for every MoE model. Only NVIDIA's kernels read them.
        Target(
            "megatron.core.transformer.moe.token_dispatcher_inference:"
            "NVLSAllGatherVDispatcher.allocate_buffers",
            returning(None),
            since="0.18",
        ),
        Target(
            f"{_INFERENCE}.moe.vllm_fused_moe:VllmFusedMoeBuffers.allocate_buffers",
            returning(None),
            since="0.20",
        ),
        *(
            Target(f"{_SPECULATION}:{path.partition(':')[2]}", instead(path), since="0.18")
            for path in (
                f"{__name__}.logic:verify_speculative_tokens",
                f"{__name__}.logic:prepare_next_forward_pass",
                f"{__name__}.logic:mamba_state_selective_copy",
            )
        ),
        Target(
            f"{_INFERENCE}.sampling.torch_sampling:fill_request_seed_noise",
            instead(f"{__name__}.logic:fill_request_seed_noise"),
            since="0.20",
        ),
        Target("<top_p_filter>", around(f"{__name__}.logic:scatter_flags_as_bytes")),
    ],
    feature=[f"{__name__}.settings:init_engine"],
)
