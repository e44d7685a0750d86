"""What the translator must know about particular modules, from an audit of 0.12 to 0.21."""

from __future__ import annotations

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from npu_adapter.translation.rewrite import Rule

#: Packages that Megatron imports and that need NVIDIA's driver or libraries.
NVIDIA_PACKAGES = frozenset(
    """
    amp_C apex causal_conv1d cuda cudnn cupy deep_ep deep_gemm emerging_optimizers
    fast_hadamard_transform fla flash_attn flash_attn_3 flash_mla flashattn_hopper flashinfer
    fused_weight_gradient_mlp_cuda gdp_attn grouped_gemm hybrid_ep_cpp mamba_ssm modelopt mok nccl
    nixl nvidia_chunked_flash_attn nvidia_kitchen nvidia_resiliency_ext nvshmem nvtx pynvml
    tensorrt_llm tilelang torch_memory_saver transformer_engine transformer_engine_torch
    """.split()  # noqa: SIM905
)

#: As they load, these ask Triton-Ascend for the chip's properties, which initialises card 0.
DEVICE_PROBING_PACKAGES = frozenset({"fla"})
#: These take only functions from them, so each import can wait for the function's first call.
DEFERRING_PACKAGES = frozenset({"megatron", "mcore_bridge"})

#: Imported without a guard and without being declared (0.12), for a line of debug output.
UNDECLARED_PACKAGES = frozenset({"psutil"})

#: Modules of Triton kernels. The stand-in lets them load, so a guarded import of one must be made
#: to fail, or its importer would choose the kernel over its plain-torch route.
TRITON_MODULES = frozenset(
    {"causal_conv1d_varlen", "fused_kv_append_kernel", "request_seed_noise", "ssd_combined"}
)

_VENDOR_PROBE: tuple[Rule, ...] = ("namespace", "is_cuda", "strings")
_SPARSE = "megatron.core.transformer.experimental_attention_variant"

#: Modules in which some CUDA spellings must stay, because they ask for NVIDIA's hardware.
LEFT: dict[str, tuple[Rule, ...]] = {
    # Would take the NPU for an NVIDIA card, and initialise it during import.
    "megatron.core.ssm.ops.gdp.common": _VENDOR_PROBE,
    # is_cuda chooses a Triton, cuDNN, TileLang or CUDA runtime call.
    "megatron.core.fusions.fused_bias_swiglu": ("is_cuda",),
    "megatron.core.fusions.fused_gated_norm": ("is_cuda",),
    "megatron.core.inference.unified_memory": ("is_cuda",),
    f"{_SPARSE}.csa_utils.fused_sparse_attention": ("is_cuda",),
    f"{_SPARSE}.dsa_cudnn_kernels": ("is_cuda",),
    f"{_SPARSE}.ops.tilelang_dsa": ("is_cuda",),
    # "cuda" names one of UCX's transports or memory types.
    "megatron.core.inference.disaggregation.transfer_backends.nixl": ("strings",),
    "megatron.core.resharding.copy_services.nixl_copy_service": ("strings",),
}


def rules_left_in(module: str) -> tuple[Rule, ...]:
    return LEFT.get(module, ())
