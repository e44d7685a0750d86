"""Some of Megatron's paths that need no TransformerEngine still fail without it: the version
test raises, the MoE router reads a name that was never bound, selective recomputation takes its
own default for FP8, and 0.12's distributed optimizer asks it to quantise no weights at all. It
is also asked for logits in fp32, and its version decides whether a layer is told its device.

Retire each part with the last release that has the fault.
"""

from npu_adapter.patching import Patch, Target, around, deferred

PATCH = Patch(
    "missing_te",
    "Fixes the paths of Megatron that fail only because TransformerEngine is absent.",
    [
        Target(
            "megatron.core.utils:is_te_min_version(version, check_equality)",
            around(f"{__name__}.logic:is_te_min_version"),
            until="0.16",
        ),
        Target(
            "megatron.core.fp8_utils:quantize_param_shard(model_params, ...)",
            around(f"{__name__}.logic:quantize_if_any"),
            until="0.12",
        ),
        Target(
            "megatron.core.transformer.moe.moe_utils:te_general_gemm",
            deferred(f"{__name__}.logic:bound_or_none"),
            create=True,
            since="0.13",
            until="0.16",
        ),
        Target(
            "<recomputation>:CheckpointWithoutOutput.__init__(self, fp8, ...)",
            around(f"{__name__}.logic:checkpoint_without_fp8"),
            since="0.13",
            until="0.19",
        ),
        Target(
            "megatron.core.extensions.transformer_engine:_get_extra_te_kwargs(config)",
            around(f"{__name__}.logic:with_a_device"),
            since="0.16",
        ),
        Target(
            "megatron.core.tensor_parallel.layers:"
            "_linear_forward(input, weight, bias, output_dtype)",
            around(f"{__name__}.logic:linear_in_output_dtype"),
            since="0.20",
        ),
    ],
)
