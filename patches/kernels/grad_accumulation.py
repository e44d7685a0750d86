"""Gradient accumulation fusion, which Megatron's training turns on by default, calls a CUDA
extension from Apex, and its linears refuse to be built without it. They get a stand-in with the
extension's two functions, which add each weight gradient into ``main_grad`` inside the matmul.
Grouped experts do the same.

Retire it when Megatron accumulates without Apex.
"""

from npu_adapter.mcore.options.declarations import Flag, SpeedOnly
from npu_adapter.patching import Patch, Target, around, constant, provides

_LAYERS = "megatron.core.tensor_parallel.layers"
_ACCUMULATE = "npu_adapter.ops.grad_accumulation:accumulate"
_AFTER = "weight gradients are added after the matmul"

PATCH = Patch(
    "grad_accumulation",
    "Adds weight gradients to main_grad inside the matmul, for gradient_accumulation_fusion.",
    [
        Target(
            f"{_LAYERS}:fused_weight_gradient_mlp_cuda",
            provides(wgrad_gemm_accum_fp32=_ACCUMULATE, wgrad_gemm_accum_fp16=_ACCUMULATE),
            create=True,
        ),
        Target(f"{_LAYERS}:_grad_accum_fusion_available", constant(True)),
        Target(
            "megatron.core.utils:drain_embedding_wgrad_compute",
            around("npu_adapter.mcore.main_grad:with_the_extension"),
        ),
        Target(
            "megatron.core.transformer.moe.experts:GroupedMLP.forward(self, ...)",
            around("npu_adapter.mcore.layers.grouped_matmul:legacy_forward"),
            until="0.16",
        ),
    ],
    options=[
        Flag(
            "--gemm-gradient-accumulation-fusion",
            action="store_true",
            help="Grouped experts add their weight gradients to main_grad in the matmul, even "
            "under --no-gradient-accumulation-fusion.",
        )
    ],
    operators=["npu_grouped_matmul_add_"],
    when_off=[
        SpeedOnly(
            "gradient_accumulation_fusion", _AFTER, resets={"defer_embedding_wgrad_compute": False}
        ),
        SpeedOnly("gemm_gradient_accumulation_fusion", _AFTER),
    ],
)
