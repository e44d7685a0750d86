"""On an NPU verl counts on MindSpeed: to make ``torch.compile`` a no-op for its entropy, and to
take its packed lengths, without which it warns at every micro-batch. Its fused log-probabilities
are a Triton kernel for NVIDIA cards. Its offloads do not know of the adapter's masks and tables.
And Ray, on which it runs, finds no emulated NPU.

Retire it when verl runs on an NPU with whichever adapter is installed.
"""

from npu_adapter.mcore.frameworks.mindspeed_stand_in import decline_beside_mindspeed
from npu_adapter.patching import Framework, Patch, Target, around, returning

_RAY = "ray._private.accelerators.npu:NPUAcceleratorManager"

PATCH = Patch(
    "verl",
    "Runs verl's Megatron engine without MindSpeed, with its entropy and use_fused_kernels.",
    [
        # Our attention reads the lengths from Megatron's PackedSeqParams.
        Target(
            "verl.models.mcore.util:preprocess_for_mindspeed(input_ids, cu_seqlens_padded, ...)",
            returning(None),
        ),
        Target(
            "verl.utils.kernel.linear_cross_entropy:linear_cross_entropy",
            around(f"{__name__}.linear_cross_entropy:linear_cross_entropy"),
        ),
        Target(
            "verl.models.mcore.model_forward_fused:patch_fused_forward(model)",
            around(f"{__name__}.fused_forward:with_summed_gradient"),
        ),
        Target(
            "verl.utils.megatron_utils:offload_megatron_model_to_cpu(models, ...)",
            around(f"{__name__}.offload:without_tables"),
        ),
        Target(
            "verl.utils.megatron_utils:offload_megatron_optimizer(optimizers, ...)",
            around(f"{__name__}.offload:without_scales"),
        ),
        Target(
            f"{_RAY}.get_current_node_num_accelerators()", around(f"{__name__}.emulated_ray:count")
        ),
        Target(
            f"{_RAY}.get_current_node_accelerator_type()", around(f"{__name__}.emulated_ray:chip")
        ),
    ],
    framework=Framework("verl", "verl", oldest="0.8", newest="0.10"),
    # The rest of verl tells CUDA from the NPU by itself, and must get true answers.
    translates=["verl.utils.megatron.tensor_parallel"],
    decline=decline_beside_mindspeed,
)
