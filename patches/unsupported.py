"""Options that only NVIDIA's libraries support fail late and obscurely, or are ignored in silence.
They are refused by name: when the arguments are checked, when a config is made, and once more when
it is used, since frameworks set options on a finished config.

A patch that supports an option lifts its refusal. Retire each when Megatron no longer needs it.
"""

from typing import Any

from npu_adapter.mcore.options.declarations import Refusal
from npu_adapter.mcore.options.host_te import has_transformer_engine
from npu_adapter.patching.patch import Patch

_FP8 = "FP8 and FP4 need TransformerEngine; train in bf16"
_OVERLAP = "this overlap of communication needs TransformerEngine"
_KERNEL = "this kernel is TransformerEngine's"
_GRAPHS = "CUDA graphs cannot be captured on an NPU"
_NVIDIA = "it needs NVIDIA's own libraries"


def _without_te(settings: Any) -> bool:
    return not has_transformer_engine()


def _is_on(settings: Any, field: str) -> bool:
    return bool(getattr(settings, field, False))


PATCH = Patch(
    "unsupported",
    "Refuses FP8, CUDA graphs and other options that an NPU does not support, naming the flag.",
    options=[
        Refusal("fp8", _FP8, flag="--fp8-format", only_if=_without_te),
        Refusal("fp8_param", _FP8, flag="--fp8-param-gather", only_if=_without_te),
        Refusal("fp8_param_gather", _FP8, only_if=_without_te),
        Refusal("fp4", _FP8, flag="--fp4-format", only_if=_without_te),
        Refusal("tp_comm_overlap", _OVERLAP, only_if=_without_te),
        Refusal("delay_wgrad_compute", _OVERLAP, only_if=_without_te),
        Refusal("overlap_dispatch_backward_with_experts_wgrad", _OVERLAP, only_if=_without_te),
        Refusal(
            "use_precision_aware_optimizer",
            "the precision-aware optimizer needs TransformerEngine's Adam",
            only_if=lambda s: not _is_on(s, "optimizer_cpu_offload") and _without_te(s),
        ),
        Refusal(
            "cpu_offloading_num_layers",
            "offloading whole layers needs TransformerEngine; recompute them instead",
            only_if=lambda s: _is_on(s, "cpu_offloading") and _without_te(s),
        ),
        Refusal("use_te_activation_func", _KERNEL, only_if=_without_te),
        Refusal("use_transformer_engine_op_fuser", _KERNEL, only_if=_without_te),
        Refusal("moe_router_fusion", _KERNEL, only_if=_without_te),
        Refusal("moe_use_grouped_tensor", _KERNEL, only_if=_without_te),
        Refusal("moe_single_grouped_weight", _KERNEL, only_if=_without_te),
        Refusal(
            "experimental_attention_variant",
            "sparse attention needs TransformerEngine, and a Hadamard kernel that is CUDA's",
            values=["dsa", "dsv4_hybrid"],
            only_if=_without_te,
        ),
        Refusal(
            "cross_entropy_fusion_impl",
            f"{_KERNEL}; choose native",
            values=["te"],
            only_if=lambda s: _is_on(s, "cross_entropy_loss_fusion") and _without_te(s),
        ),
        Refusal("enable_cuda_graph", _GRAPHS),
        Refusal("external_cuda_graph", _GRAPHS),
        Refusal("cuda_graph_impl", _GRAPHS, allowed=["none"]),
        Refusal("optimizer_cuda_graph", _GRAPHS),
        Refusal(
            "moe_router_dtype",
            "an NPU would route in fp32 without saying so; choose fp32",
            values=["fp64"],
        ),
        Refusal("moe_token_dispatcher_type", f"{_NVIDIA}; choose alltoall", values=["flex"]),
        Refusal("transformer_impl", _NVIDIA, values=["inference_optimized"]),
        Refusal("nccl_ub", _NVIDIA, flag="--use-nccl-ub"),
        Refusal("symmetric_ar_type", _NVIDIA),
        Refusal("batch_invariant_mode", _NVIDIA),
        Refusal("fine_grained_activation_offloading", _NVIDIA),
        Refusal("log_straggler", _NVIDIA),
        Refusal("record_memory_history", "it reads CUDA's allocator"),
        Refusal(
            "profile",
            "it starts NVIDIA's profiler, unless --use-pytorch-profiler is given too",
            only_if=lambda s: not _is_on(s, "use_pytorch_profiler"),
        ),
    ],
)
