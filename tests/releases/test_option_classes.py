"""Every config field of this release that mentions an NVIDIA package is in one of three classes.

For a new one, read what it does. Then declare it in patches/device/unsupported.py, or list it here.
"""

import ast
import importlib.util
import itertools
import re
from pathlib import Path

import pytest

from npu_adapter.mcore.options.declarations import Refusal, SpeedOnly
from npu_adapter.patching.catalogue import built_in_patches

NVIDIA = re.compile(
    r"transformer.?engine|\bTE\b|\bte_|cuda|nccl|nvidia|triton|flash.?(attn|attention|infer)|apex"
    r"|deep.?ep|hybrid.?ep|cudnn|cublas|cutlass|cute|nvshmem|nvls|nvlink|kitchen|modelopt|nvrx"
    r"|resiliency|\bfp[48]|mxfp|nvfp|\bfla\b|mamba.ssm|causal.conv|sharp|userbuf|tilelang|hopper"
    r"|blackwell|nvtx|nsys|deep.?gemm|vllm",
    re.IGNORECASE,
)

#: These need no NVIDIA package, or a patch supplies what they need.
FIRST_CLASS = """
    activation_func_tanh_clamp_scale async_ckpt_use_cpu_shm async_strategy attention_backend
    attn_logit_softcapping batch_p2p_sync ckpt_drop_redundant_extra_state
    ckpt_fully_parallel_load_per_rank_objects cp_comm_type disable_bf16_reduced_precision_matmul
    disable_ep_consensus distrib_optim_fully_reshardable_mem_efficient
    dsa_indexer_weights_proj_output_dtype empty_unused_memory_level enable_one_logger
    ep_overlap_early_attn_memory_release eval_empty_cuda_cache flight_recorder_dump_on_timeout
    flight_recorder_dump_path flight_recorder_extra_dump_on_exec flight_recorder_trace_buffer_size
    fsdp_db_use_persist_buf_on_alloc_fail fsdp_double_buffer gdn_conv_pad_alignment
    gdn_kernel_backend grad_buffer_offload high_priority_a2a_comm_stream inference_max_requests
    inference_max_seq_length mamba_chunk_size megatron_fsdp_enable_fine_grained_param_gather
    megatron_fsdp_grad_comm_dtype megatron_fsdp_max_pool_double_buffer megatron_fsdp_padded_shards
    memory_keys microbatch_group_size_per_vp_stage moe_grouped_gemm
    moe_shared_expert_intermediate_size moe_shared_expert_overlap moe_shortcut_connection
    moe_shortcut_parallel muon_concurrent_groups nccl_communicator_config_path nvtx_ranges
    overlap_outer_communication overlap_param_gather pad_buckets_for_high_nccl_busbw
    pad_packed_seq_alignment recompute_modules refit_execution_batch_bytes rl_inference_parsers
    seed ssm_states_dtype ssm_states_shape start_suspended timing_log_level trust_remote_code
    use_pytorch_profiler
"""

#: These are read only with another option, and share its class.
TUNING = {
    "cuda_graph_impl": """
        cuda_graph_all_prefills cuda_graph_max_tokens cuda_graph_mixed_prefill_count
        cuda_graph_retain_backward_graph cuda_graph_sizing_distribution
        cuda_graph_thd_max_packed_sequences cuda_graph_use_single_mempool cuda_graph_warmup_steps
        decode_only_cuda_graphs inference_cuda_graph_all_prefills inference_cuda_graph_max_tokens
        inference_dynamic_batching_cuda_graph_mixed_prefill_count
        inference_dynamic_batching_cuda_graph_sizing_distribution
        inference_dynamic_batching_num_cuda_graphs megatron_fsdp_cuda_graph_mode
        static_kv_memory_pointers use_cuda_graphs_for_non_decode_steps
    """,
    "use_kitchen": "kitchen_attention_backend",
    "fp4": "fp4_quantizer_factory fp4_recipe fp4_recipe_attrs",
    "transformer_impl": """
        inference_flashinfer_mxfp8_token_capacity inference_grouped_gemm_backend
        inference_moe_disable_fused_quant_kernels inference_moe_router_backend
        inference_moe_token_dispatcher_type
    """,
    "fp8": """
        cross_entropy_mxfp8_grad dsa_indexer_qk_proj_use_quantization
        dsa_indexer_weights_proj_use_quantization first_last_layers_bf16 fp8_amax_compute_algo
        fp8_amax_history_len fp8_dot_product_attention fp8_interval fp8_margin
        fp8_multi_head_attention fp8_output_proj fp8_quantizer_factory fp8_recipe fp8_recipe_attrs
        fp8_wgrad kda_disable_fp8 keep_fp8_transpose_cache
        keep_fp8_transpose_cache_when_using_custom_fsdp keep_mtp_in_bf16 mla_proj_use_quantization
        moe_router_padding_for_fp8 moe_router_padding_for_quantization
        reuse_grad_buf_for_mxfp8_param_ag stream_ckpt_dequant tp_only_amax_red
        use_fused_mla_kv_rope_quant use_fused_mla_q_uproj
    """,
    "batch_invariant_mode": """
        batch_invariant_backend batch_invariant_collective moe_ep_invariant_combine
    """,
    "moe_token_dispatcher_type": """
        max_seq_length_per_sample moe_deepep_num_sms moe_flex_dispatcher_num_sms
        moe_hybridep_num_blocks_permute moe_hybridep_num_blocks_unpermute moe_hybridep_num_sms
        moe_hybridep_num_sms_preprocessing moe_hybridep_pad_uneven_dispatch_inputs
        moe_hybridep_routing_map_mode
    """,
    "moe_paged_stash": """
        moe_paged_stash_buffer_size_factor_cpu moe_paged_stash_buffer_size_factor_cuda
    """,
    "fine_grained_activation_offloading": """
        activation_offload_fraction delta_offload_bytes_across_pp_ranks
        fine_grained_offloading_max_inflight_offloads
    """,
    "cpu_offloading": "cpu_offloading_retain_pinned_cpu_buffers",
    "nccl_ub": "disable_symmetric_registration",
    "symmetric_ar_type": "nccl_all_reduce_for_prefill",
    "gdp_cutedsl_kernel": "gdp_num_chunk_states_to_recompute",
    "profile": "record_shapes use_nsys_profiler",
}


def declared_fields():
    options = [o for patch in built_in_patches() for o in (*patch.options, *patch.when_off)]
    fields = {option.field for option in options if isinstance(option, Refusal | SpeedOnly)}
    return fields.union(*(o.resets or () for o in options if isinstance(o, SpeedOnly)))


def fields_that_mention_nvidia(root):
    for path in Path(root).rglob("*config*.py"):
        for config in ast.parse(path.read_text(encoding="utf-8")).body:
            body = config.body if isinstance(config, ast.ClassDef) else []
            for field, below in itertools.zip_longest(body, body[1:]):
                if isinstance(field, ast.AnnAssign):
                    text = getattr(below.value, "value", "") if isinstance(below, ast.Expr) else ""
                    if NVIDIA.search(f"{field.target.id} {text}"):
                        yield field.target.id


def without_a_class(fields):
    return set(fields) - declared_fields() - set(" ".join([FIRST_CLASS, *TUNING.values()]).split())


@pytest.mark.feature("Each config field that mentions NVIDIA has a class")
def test_every_field_of_this_release_has_a_class():
    roots = importlib.util.find_spec("megatron").submodule_search_locations
    fields = list(fields_that_mention_nvidia(next(iter(roots))))
    assert "fp8" in fields
    assert without_a_class(fields) == set()


def test_a_new_field_is_noticed_by_its_name_or_its_text(tmp_path):
    (tmp_path / "new_config.py").write_text(
        "class Config:\n"
        "    use_cudnn_router: bool = False\n"
        "    fast_router: bool = False\n"
        "    'Needs Transformer Engine 3.'\n"
        "    slow_router: bool = False\n"
        "    'Plain torch.'\n"
    )
    found = without_a_class(fields_that_mention_nvidia(tmp_path))
    assert found == {"use_cudnn_router", "fast_router"}


def test_a_tuning_field_belongs_to_a_declared_option():
    assert set(TUNING) <= declared_fields()
