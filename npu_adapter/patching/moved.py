"""The modules, classes and functions that Megatron has moved or renamed.

A built-in target begins with ``<name>``, and becomes one target for each of that name's places.
"""

from __future__ import annotations

import itertools
from collections.abc import Iterator

from npu_adapter.patching.releases import OLDEST, format_release, parse_release

_CORE = "megatron.core"
_ENGINES = f"{_CORE}.inference.engines"
_CONTEXT = f"{_CORE}.inference.contexts.dynamic_context:DynamicInferenceContext"
_CONTROLLER = (
    f"{_CORE}.inference.text_generation_controllers.text_generation_controller:"
    "TextGenerationController"
)
_SAMPLER = f"{_CORE}.inference.sampling.torch_sampling:TorchSampling"
_FSDP = f"{_CORE}.distributed.fsdp"
_GRADIENTS = f"{_CORE}.distributed.finalize_model_grads"
_OPTIMIZER_CONFIG = f"{_CORE}.optimizer.optimizer_config:OptimizerConfig"

#: Each place, by the release from which the symbol is there. Before the first, it is nowhere.
MOVED = {
    # Modules.
    "causal_conv1d_varlen": {
        "0.17": f"{_CORE}.ssm.ops.causal_conv1d_varlen",
        "0.20": f"{_CORE}.ssm.ops.common.causal_conv1d_varlen",
    },
    "cross_entropy": {
        "0.12": f"{_CORE}.tensor_parallel.cross_entropy",
        "0.21": f"{_CORE}.ops.loss.cross_entropy",
    },
    "fused_cross_entropy": {
        "0.12": f"{_CORE}.fusions.fused_cross_entropy",
        "0.21": f"{_CORE}.ops.loss.fused_cross_entropy",
    },
    "gdn_kernels": {
        "0.16": f"{_CORE}.ssm.gated_delta_net",
        "0.19": f"{_CORE}.ssm.gated_delta_net.common",
    },
    "offloading": {
        "0.16": f"{_CORE}.pipeline_parallel.fine_grained_activation_offload",
        "0.21": f"{_CORE}.activation_policy.offload.fine_grained_activation_offload",
    },
    "recomputation": {
        "0.12": f"{_CORE}.tensor_parallel.random",
        "0.21": f"{_CORE}.activation_policy.recompute.checkpointing",
    },
    # Classes.
    "DynamicInferenceEngine": {
        "0.12": f"{_ENGINES}.dynamic_engine:DynamicInferenceEngine",
        "0.21": f"{_ENGINES}.dynamic.engine:DynamicInferenceEngine",
    },
    "FullyShardedDataParallel": {
        "0.14": f"{_FSDP}.mcore_fsdp_adapter:FullyShardedDataParallel",
        "0.20": f"{_FSDP}.mcore_fsdp_adapter:FullyShardedDataParallelV1",
        "0.21": f"{_FSDP}.mcore_adapter_v1:FullyShardedDataParallelV1",
    },
    "FusedLayerNorm": {
        "0.12": f"{_CORE}.fusions.fused_layer_norm:FusedLayerNorm",
        "0.21": f"{_CORE}.ops.norm.fused_layer_norm:FusedLayerNorm",
    },
    "GatedDeltaNet": {
        "0.16": f"{_CORE}.ssm.gated_delta_net:GatedDeltaNet",
        "0.19": f"{_CORE}.ssm.gated_delta_net.gdn:GatedDeltaNet",
    },
    "HybridStack": {
        "0.13": f"{_CORE}.ssm.mamba_block:MambaStack",
        "0.18": f"{_CORE}.models.hybrid.hybrid_block:HybridStack",
    },
    "TransformerLayer": {
        "0.12": f"{_CORE}.transformer.transformer_layer:TransformerLayer",
        "0.21": f"{_CORE}.transformer.transformer_layer:_TransformerLayer",
    },
    "WrappedTorchNorm": {
        "0.12": f"{_CORE}.transformer.torch_norm:WrappedTorchNorm",
        "0.21": f"{_CORE}.ops.norm.torch_norm:WrappedTorchNorm",
    },
    # Functions and methods.
    "add_request": {
        "0.12": f"{_ENGINES}.dynamic_engine:DynamicInferenceEngine.add_request",
        "0.21": f"{_ENGINES}.dynamic.requests:RequestIntakeMixin.add_request",
    },
    "allreduce_norm_grads": {
        "0.12": f"{_GRADIENTS}:_allreduce_layernorm_grads",
        "0.13": f"{_GRADIENTS}:_allreduce_non_tensor_model_parallel_grads",
    },
    "apply_gated_norm": {
        "0.16": f"{_CORE}.ssm.gated_delta_net:GatedDeltaNet._apply_gated_norm",
        "0.19": f"{_CORE}.ssm.gated_delta_net.common:_GDNBase._apply_gated_norm",
    },
    "calculate_log_probs": {
        "0.16": f"{_CONTEXT}.calculate_log_probs",
        "0.19": f"{_CONTEXT}.calculate_log_probs_tensors",
    },
    "core_transformer_config_from_args": {
        "0.12": "megatron.training.arguments:core_transformer_config_from_args",
        "0.18": "megatron.training.argument_utils:core_transformer_config_from_args",
    },
    "get_device_arch_version": {
        "0.12": "megatron.training.utils:get_device_arch_version",
        "0.18": "megatron.training.utils.common_utils:get_device_arch_version",
    },
    "inference_layer_spec": {
        "0.16": f"{_CORE}.models.gpt.gpt_layer_specs:get_gpt_layer_with_inference_spec",
        "0.17": f"{_CORE}.models.gpt.gpt_layer_specs:get_gpt_layer_with_inference_submodules",
    },
    "ssm_decode": {
        "0.17": f"{_CORE}.ssm.mamba_mixer:MambaMixer._ssm_decode",
        "0.20": f"{_CORE}.ssm.mamba_mixer:MambaMixer.ssm_decode",
    },
    # The innermost function that holds it.
    "top_p_filter": {
        "0.12": f"{_CONTROLLER}.sample_from_logits",
        "0.16": f"{_CONTROLLER}._torch_sampling_func",
        "0.18": f"{_SAMPLER}.sample_from_logits",
        "0.19": f"{_SAMPLER}._modify_logits_for_top_p_filtering",
    },
    "validate_optimizer_config": {
        "0.12": f"{_OPTIMIZER_CONFIG}.__post_init__",
        "0.21": f"{_OPTIMIZER_CONFIG}.validate",
    },
}


def places(
    path: str, since: str | None = None, until: str | None = None
) -> Iterator[tuple[str, str | None, str | None]]:
    """Each path that ``<name>rest`` stands for between two releases, with its first and last."""
    name, _, rest = path[1:].partition(">")
    if name not in MOVED:
        raise ValueError(f"The target {path!r} names nothing in {__name__}.MOVED.")
    starts = [parse_release(release) for release in MOVED[name]]
    ends = [(major, minor - 1) for major, minor in starts[1:]]
    for place, start, end in itertools.zip_longest(MOVED[name].values(), starts, ends):
        first = max(start, parse_release(since)) if since else start
        last = min(filter(None, (end, until and parse_release(until))), default=None)
        if not last or first <= last:
            yield (
                place + rest,
                format_release(first) if first > OLDEST else None,
                format_release(last) if last else None,
            )
