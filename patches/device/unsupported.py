"""Options that only NVIDIA's libraries support fail late and obscurely, or are ignored in silence.
One that changes only speed is set to the nearest thing that an NPU has. One that would change
results is refused by name. Both happen when the arguments are checked, when a config is made, and
once more when it is used, since frameworks set options on a finished config.

What a patch supports is not here, but in its own `when_off`. Retire each entry when Megatron no
longer needs it.
"""

from typing import Any

from npu_adapter.mcore.options.conditions import WITHOUT_TE, absent, given
from npu_adapter.mcore.options.declarations import Adjust, Condition, NeedsPatch, Refusal, SpeedOnly
from npu_adapter.mcore.options.fp8 import BEFORE_A5, IN_BF16
from npu_adapter.patching import Patch


def _only_in_te(field: str, instead: str, **settings: Any) -> SpeedOnly:
    return SpeedOnly(field, instead, only_if=WITHOUT_TE, **settings)


def _low_precision(field: str, **settings: Any) -> Refusal:
    why = "an NPU lacks this format or recipe of NVIDIA's; train in bf16, or on an A5 in FP8"
    return Refusal(field, why, only_if=WITHOUT_TE, **settings)


def _fp8(field: str, **settings: Any) -> Refusal:
    why = f"only an A5 computes in FP8; {IN_BF16}"
    return Refusal(field, why, only_if=BEFORE_A5 & WITHOUT_TE, **settings)


def _weight_shards(field: str, size: str) -> Refusal:
    beyond = Condition(
        "above the tensor-parallel size",
        lambda s: getattr(s, field) > (getattr(s, size) or s.tensor_model_parallel_size),
    )
    why = "it sets the layout of ranks for layers that gather their weights; use FSDP instead"
    return Refusal(field, why, only_if=beyond & WITHOUT_TE)


_EAGER = "it runs without CUDA graphs"
_GRAPH_SETTINGS: dict[str, Any] = {
    "cuda_graph_scope": [],
    "cuda_graph_scope_deprecated": None,
    "cuda_graph_modules": [],
    "inference_cuda_graph_scope": "none",
    "cuda_graph_pair_hybrid_layers": False,
    "mhc_recompute_attn_cuda_graph_split": False,
    "delay_offload_until_cuda_graph": False,
    "moe_pad_experts_for_cuda_graph_inference": False,
    "rl_persist_cuda_graphs": False,
    "rl_training_cuda_graphs": False,
}
_GRAPHS = [
    SpeedOnly("cuda_graph_impl", _EAGER, allowed=["none"], becomes="none", resets=_GRAPH_SETTINGS),
    SpeedOnly("enable_cuda_graph", _EAGER, resets=_GRAPH_SETTINGS),
    SpeedOnly("external_cuda_graph", _EAGER, resets=_GRAPH_SETTINGS),
    SpeedOnly("optimizer_cuda_graph", _EAGER),
    SpeedOnly("num_cuda_graphs", _EAGER, becomes=None),
    _only_in_te("te_rng_tracker", "Megatron's own tracker of random states is used"),
    _only_in_te("use_te_rng_tracker", "Megatron's own tracker of random states is used"),
]

_PLAIN_BUFFERS = "HCCL's ordinary collectives and buffers are used"
_COMMUNICATION = [
    SpeedOnly(
        "moe_token_dispatcher_type",
        "the alltoall dispatcher moves the tokens",
        values=["flex"],
        becomes="alltoall",
        resets={
            "moe_enable_deepep": False,
            "moe_flex_dispatcher_backend": "deepep",
            "moe_permute_fusion_into_hybridep": False,
            "moe_ncclep_static_shape": False,
            "moe_ncclep_zero_copy": False,
            # Megatron repeats, without a limit, a step that overflows this one.
            "moe_expert_rank_capacity_factor": None,
            "moe_paged_stash": False,
        },
    ),
    SpeedOnly("moe_virtual_expert_load_balance", "each expert stays on its own rank"),
    SpeedOnly(
        "nccl_ub", _PLAIN_BUFFERS, flag="--use-nccl-ub", resets={"fsdp_manual_registration": False}
    ),
    SpeedOnly("gtp_remat_nccl_ub", _PLAIN_BUFFERS, becomes=None),
    SpeedOnly("gtp_expert_remat_nccl_ub", _PLAIN_BUFFERS, becomes=None),
    SpeedOnly("symmetric_ar_type", _PLAIN_BUFFERS, becomes=None),
    SpeedOnly("use_sharp", _PLAIN_BUFFERS, resets={"sharp_enabled_group": None}),
    SpeedOnly("pipeline_model_parallel_comm_backend", _PLAIN_BUFFERS, values=["ucc"], becomes=None),
]

_ON_DEVICE = "activations stay on the device; if memory runs out, use --recompute-granularity"
_MEMORY = [
    _only_in_te(
        "cpu_offloading_num_layers", _ON_DEVICE, becomes=0, resets={"cpu_offloading": False}
    ),
    _only_in_te("cpu_offloading", _ON_DEVICE),
    SpeedOnly("moe_paged_stash", _ON_DEVICE),
    SpeedOnly("memory_efficient_layer_norm", "the norm keeps its input for the backward pass"),
]

_SEPARATE = "its steps run one by one, on the NPU's kernels"
_PER_EXPERT = "each expert keeps its own parameters, and the grouped matmul reads them"
_DEFAULT_KERNEL = "the default implementation runs"
_KERNELS = [
    _only_in_te("moe_router_fusion", _SEPARATE),
    _only_in_te("moe_router_aux_loss_fusion", _SEPARATE),
    _only_in_te("use_transformer_engine_op_fuser", _SEPARATE),
    _only_in_te("use_te_activation_func", _SEPARATE),
    _only_in_te("use_grouped_gemm_for_dense_mlp", _SEPARATE),
    _only_in_te(
        "use_grouped_gemm_for_shared_expert",
        _SEPARATE,
        resets={"moe_shared_expert_glu_interleave_size": None},
    ),
    _only_in_te("fused_single_qkv_rope", _SEPARATE),
    _only_in_te("fused_residual_rmsnorm", _SEPARATE),
    SpeedOnly(
        "moe_megakernel_backend",
        _SEPARATE,
        becomes=None,
        resets={"moe_megakernel_backend_config": None},
    ),
    SpeedOnly("use_fused_mhc", _SEPARATE, resets={"mhc_fused_backend": "auto"}),
    SpeedOnly("gdn_pre_gated_delta_rule_fusion", _SEPARATE),
    SpeedOnly("gdn_gated_output_norm_fusion", _SEPARATE),
    _only_in_te("moe_use_grouped_tensor", _PER_EXPERT),
    _only_in_te("moe_single_grouped_weight", _PER_EXPERT),
    _only_in_te("moe_single_grouped_bias", _PER_EXPERT),
    SpeedOnly(
        "cross_entropy_fusion_impl",
        "Megatron's own fused loss runs",
        values=["te"],
        becomes="native",
        only_if=given("cross_entropy_loss_fusion") & WITHOUT_TE,
    ),
    SpeedOnly(
        "cross_entropy_fusion_impl",
        "Megatron's own fused loss runs",
        values=["liger"],
        becomes="native",
        only_if=given("cross_entropy_loss_fusion"),
    ),
    SpeedOnly("flash_attention_version", "the NPU's attention kernel runs", becomes=None),
    SpeedOnly("rmsnorm_impl", _DEFAULT_KERNEL, values=["liger"], becomes="te"),
    SpeedOnly("mamba_kernel_backend", _DEFAULT_KERNEL, values=["cudnn"], becomes="triton"),
    SpeedOnly("dsa_kernel_backend", _DEFAULT_KERNEL, values=["cudnn", "tilelang"], becomes="none"),
    SpeedOnly("gdp_cutedsl_kernel", _DEFAULT_KERNEL),
    SpeedOnly("muon_use_syrk", _DEFAULT_KERNEL),
]

_TORCH_SAMPLES = "torch samples the tokens"
_NO_UNIFIED_MEMORY = "it uses the device's own memory"
_INFERENCE = [
    SpeedOnly(
        "transformer_impl",
        "the layers of --transformer-impl transformer_engine run, which hold the same weights",
        values=["inference_optimized"],
        becomes="transformer_engine",
        resets={
            "inference_fuse_tp_communication": False,
            "inference_disable_triton_nvls_kernels": False,
            "inference_shortcut_moe_overlap": False,
        },
    ),
    SpeedOnly("use_flashinfer_fused_rope", _DEFAULT_KERNEL),
    SpeedOnly("sampling_backend", _TORCH_SAMPLES, values=["flashinfer"], becomes="torch"),
    SpeedOnly(
        "inference_dynamic_batching_sampling_backend",
        _TORCH_SAMPLES,
        values=["flashinfer"],
        becomes="torch",
    ),
    SpeedOnly("unified_memory_level", _NO_UNIFIED_MEMORY, becomes=0),
    SpeedOnly("inference_dynamic_batching_unified_memory_level", _NO_UNIFIED_MEMORY, becomes=0),
    SpeedOnly("rl_inference_model_unified_memory_level", _NO_UNIFIED_MEMORY, becomes=0),
    SpeedOnly("refit_method", "Gloo copies the weights", allowed=["gloo", "nccl"], becomes="gloo"),
]

_NOT_LOGGED = "this figure is not logged, since it comes from NVIDIA's management library"
_LOGS = [
    SpeedOnly("log_straggler", _NOT_LOGGED),
    SpeedOnly("log_energy", _NOT_LOGGED),
    SpeedOnly("log_device_memory_used", _NOT_LOGGED),
]

_QUANTIZES = "it quantizes with NVIDIA's own libraries; train in bf16"
_RESILIENCY = "it is a feature of NVIDIA's resiliency extension; restart from ordinary checkpoints"
_WITHOUT_RESILIENCY = absent("nvidia_resiliency_ext", "nvidia-resiliency-ext")
_REFUSED = [
    _fp8("fp8", flag="--fp8-format"),
    _fp8("fp8_param", flag="--fp8-param-gather"),
    _fp8("fp8_param_gather"),
    _low_precision("fp4", flag="--fp4-format"),
    _low_precision("fp4_param", flag="--fp4-param-gather"),
    _low_precision("fp4_param_gather"),
    _low_precision("moe_dispatch_fwd_dtype", allowed=["bf16"]),
    _low_precision("moe_combine_bwd_dtype", allowed=["bf16"]),
    _low_precision("te_precision_config_file"),
    _low_precision("quant_recipe", flag="--te-precision-config-file"),
    Refusal("activation_func_fp8_input_store", "it rounds saved activations to FP8"),
    Refusal("use_kitchen", _QUANTIZES),
    Refusal("use_kitchen_attention", _QUANTIZES),
    Refusal("kitchen_config_file", _QUANTIZES),
    Refusal("kitchen_recipe_number", _QUANTIZES),
    Refusal("inference_moe_nvfp4_recipe", _QUANTIZES),
    Refusal("moe_training_matches_inference", _QUANTIZES),
    Refusal(
        "moe_router_dtype",
        "an NPU would route in fp32 without saying so; choose fp32",
        values=["fp64"],
    ),
    Refusal(
        "batch_invariant_mode",
        "the NPU's kernels do not promise the same bits for every size of batch",
    ),
    _weight_shards("tensor_parallel_num_weight_shards", "tensor_model_parallel_size"),
    _weight_shards("expert_tensor_parallel_num_weight_shards", "expert_tensor_parallel_size"),
    Refusal("enable_ft_package", _RESILIENCY, only_if=_WITHOUT_RESILIENCY),
    Refusal("inprocess_restart", _RESILIENCY, only_if=_WITHOUT_RESILIENCY),
    Refusal("non_persistent_ckpt_type", _RESILIENCY, values=["local"], only_if=_WITHOUT_RESILIENCY),
]

_TE_SPEC = "The TransformerEngine layer spec", "te_spec"
_SPECS = "megatron.core.models.gpt.gpt_layer_specs:get_gpt_layer_with_transformer_engine"
_WITHOUT_A_FLAG = [
    NeedsPatch("pretrain()", "megatron_source", "megatron.training.initialize:initialize_megatron"),
    NeedsPatch(*_TE_SPEC, f"{_SPECS}_spec", unless="transformer_engine", until="0.16"),
    NeedsPatch(*_TE_SPEC, f"{_SPECS}_submodules", unless="transformer_engine", since="0.17"),
    NeedsPatch(
        "--moe-grouped-gemm under the local spec",
        "grouped_matmul",
        "megatron.core.transformer.moe.grouped_gemm_util:assert_grouped_gemm_is_available",
        until="0.16",
    ),
    NeedsPatch(
        "A Mamba layer",
        "mamba",
        "megatron.core.ssm.mamba_mixer:MambaMixer.__init__",
        unless="mamba_ssm",
    ),
    NeedsPatch(
        "Generation with a paged KV cache",
        "paged_attention",
        "megatron.core.transformer.attention:is_fa_min_version",
        since="0.13",
    ),
]

PATCH = Patch(
    "unsupported",
    "Runs CUDA graphs and other options for speed on what an NPU has, and refuses others by name.",
    options=[
        Adjust("npu_adapter.mcore.options.fp8:use_bf16_if_asked"),
        *_GRAPHS,
        *_COMMUNICATION,
        *_MEMORY,
        *_KERNELS,
        *_INFERENCE,
        *_LOGS,
        *_REFUSED,
        *_WITHOUT_A_FLAG,
    ],
)
