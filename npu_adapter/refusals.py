"""The options that cannot be served on an NPU, and the check that names them."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

from npu_adapter.errors import UnsupportedError
from npu_adapter.host_te import why_stand_aside


class _Option(NamedTuple):
    """`field` is its name in a config or in the parsed arguments."""

    field: str
    flag: str
    why: str
    is_asked: Callable[[Any], Any] = bool
    #: Other fields, without and with which this one is harmless.
    given: str | None = None
    unless: str | None = None


_FP8 = "FP8 and FP4 need TransformerEngine; train in bf16"
_OVERLAP = "this overlap of communication needs TransformerEngine"
_KERNEL = "this kernel is TransformerEngine's"
_GRAPHS = "CUDA graphs cannot be captured on an NPU"
_NVIDIA = "it needs NVIDIA's own libraries"


def _equals(*values: str) -> Callable[[Any], bool]:
    return lambda value: value in values


_WITHOUT_TRANSFORMER_ENGINE = [
    _Option("fp8", "--fp8-format", _FP8),
    _Option("fp8_param", "--fp8-param-gather", _FP8),
    _Option("fp8_param_gather", "--fp8-param-gather", _FP8),
    _Option("fp4", "--fp4-format", _FP8),
    _Option("tp_comm_overlap", "--tp-comm-overlap", _OVERLAP),
    _Option("delay_wgrad_compute", "--delay-wgrad-compute", _OVERLAP),
    _Option(
        "overlap_dispatch_backward_with_experts_wgrad",
        "--overlap-dispatch-backward-with-experts-wgrad",
        _OVERLAP,
    ),
    _Option(
        "use_precision_aware_optimizer",
        "--use-precision-aware-optimizer",
        "the precision-aware optimizer needs TransformerEngine's Adam",
        unless="optimizer_cpu_offload",
    ),
    _Option(
        "cpu_offloading_num_layers",
        "--cpu-offloading-num-layers",
        "offloading whole layers needs TransformerEngine; recompute them instead",
        given="cpu_offloading",
    ),
    _Option("use_te_activation_func", "--use-te-activation-func", _KERNEL),
    _Option("use_transformer_engine_op_fuser", "--use-transformer-engine-op-fuser", _KERNEL),
    _Option("moe_router_fusion", "--moe-router-fusion", _KERNEL),
    _Option("moe_use_grouped_tensor", "--moe-use-grouped-tensor", _KERNEL),
    _Option("moe_single_grouped_weight", "--moe-single-grouped-weight", _KERNEL),
    _Option(
        "experimental_attention_variant",
        "--experimental-attention-variant",
        "sparse attention needs TransformerEngine, and a Hadamard kernel that is CUDA's",
        _equals("dsa", "dsv4_hybrid"),
    ),
    _Option(
        "cross_entropy_fusion_impl",
        "--cross-entropy-fusion-impl",
        f"{_KERNEL}; choose native",
        _equals("te"),
        given="cross_entropy_loss_fusion",
    ),
]

_ALWAYS = [
    _Option("enable_cuda_graph", "--enable-cuda-graph", _GRAPHS),
    _Option("external_cuda_graph", "--external-cuda-graph", _GRAPHS),
    _Option("cuda_graph_impl", "--cuda-graph-impl", _GRAPHS, lambda value: value != "none"),
    _Option("optimizer_cuda_graph", "--optimizer-cuda-graph", _GRAPHS),
    _Option(
        "moe_router_dtype",
        "--moe-router-dtype",
        "an NPU would route in fp32 without saying so; choose fp32",
        _equals("fp64"),
    ),
    _Option(
        "moe_token_dispatcher_type",
        "--moe-token-dispatcher-type",
        f"{_NVIDIA}; choose alltoall",
        _equals("flex"),
    ),
    _Option("transformer_impl", "--transformer-impl", _NVIDIA, _equals("inference_optimized")),
    _Option("nccl_ub", "--use-nccl-ub", _NVIDIA),
    _Option("symmetric_ar_type", "--symmetric-ar-type", _NVIDIA),
    _Option("batch_invariant_mode", "--batch-invariant-mode", _NVIDIA),
    _Option("fine_grained_activation_offloading", "--fine-grained-activation-offloading", _NVIDIA),
    _Option("log_straggler", "--log-straggler", _NVIDIA),
    _Option("record_memory_history", "--record-memory-history", "it reads CUDA's allocator"),
    _Option(
        "profile",
        "--profile",
        "it starts NVIDIA's profiler, unless --use-pytorch-profiler is given too",
        unless="use_pytorch_profiler",
    ),
]


def refuse_unsupported(settings: Any) -> None:
    """Check a Megatron config or the parsed arguments, and name every fault at once."""
    asked = [option for option in _WITHOUT_TRANSFORMER_ENGINE if _is_asked(option, settings)]
    if asked and why_stand_aside():
        asked = []
    asked += [option for option in _ALWAYS if _is_asked(option, settings)]
    if asked:
        lines = "".join(
            f"\n  {option.flag} ({option.field}={getattr(settings, option.field)!r}): {option.why}."
            for option in asked
        )
        raise UnsupportedError(f"These options cannot be served on an NPU. Turn them off:{lines}")


def _is_asked(option: _Option, settings: Any) -> bool:
    value = getattr(settings, option.field, None)
    if value is None or not option.is_asked(value):
        return False
    if option.given and not getattr(settings, option.given, False):
        return False
    return not (option.unless and getattr(settings, option.unless, False))
