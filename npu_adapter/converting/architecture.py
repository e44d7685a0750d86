"""The arguments of ``pretrain_gpt.py`` that decide what a model computes.

Both sides are reduced to these, so an export is refused unless its config describes the model.
"""

from __future__ import annotations

from typing import Any

from npu_adapter import log
from npu_adapter.errors import UnsupportedError

Architecture = dict[str, Any]

#: Those that mcore-bridge builds from Megatron's own layers, and that ``pretrain_gpt.py`` can too.
FAMILIES = ("llama", "qwen2", "qwen3", "qwen2_moe", "qwen3_moe", "glm4_moe", "deepseek_v3")

# Each argument, with Megatron's default.
_ALWAYS: Architecture = {
    "num_layers": None,
    "hidden_size": None,
    "ffn_hidden_size": None,
    "num_attention_heads": None,
    "normalization": "LayerNorm",
    "layernorm_epsilon": None,
    "swiglu": False,
    "add_bias_linear": True,
    "add_qkv_bias": False,
    "qk_layernorm": False,
    "position_embedding_type": "learned_absolute",
    "rotary_base": None,
    "rotary_percent": 1.0,
    "use_rope_scaling": False,
    "rope_scaling_factor": 8.0,
    "untie_embeddings_and_output_weights": False,
    "multi_latent_attention": False,
    "num_experts": None,
}
_PLAIN_ATTENTION: Architecture = {"num_query_groups": None, "kv_channels": None}
_LATENT_ATTENTION: Architecture = dict.fromkeys(
    ["q_lora_rank", "kv_lora_rank", "qk_head_dim", "qk_pos_emb_head_dim", "v_head_dim", "rope_type"]
) | {"rotary_scaling_factor": 1.0, "mscale": 1.0, "mscale_all_dim": 0.0}
_EXPERTS: Architecture = {
    "moe_layer_freq": 1,
    "moe_ffn_hidden_size": None,
    "moe_shared_expert_intermediate_size": None,
    "moe_shared_expert_gate": False,
    "moe_router_topk": None,
    "moe_router_score_function": "softmax",
    "moe_router_pre_softmax": False,
    "moe_router_enable_expert_bias": False,
    "moe_router_topk_scaling_factor": 1.0,
    "moe_router_num_groups": 1,
    "moe_router_group_topk": 1,
}
#: No family has these, so each must be as it is here.
_NEVER: Architecture = {"softmax_type": "vanilla"} | dict.fromkeys(
    """
    spec yaml_cfg heterogeneous_layers_config_path experimental_attention_variant use_mup
    hybrid_override_pattern hybrid_layer_pattern use_legacy_models window_size no_rope_freq
    rotary_interleaved rotary_seq_len_interpolation_factor qk_l2_norm attention_output_gate
    layernorm_zero_centered_gamma apply_layernorm_1p apply_residual_connection_post_layernorm
    activation_func_clamp_value glu_linear_offset moe_latent_size moe_apply_probs_on_input
    softmax_scale attn_logit_softcapping final_logit_softcapping noop_layers rope_scaling_type
    """.split()  # noqa: SIM905
)
#: Most releases have no flags for these, but MindSpeed-LLM's set them.
_YARN = {"original_max_position_embeddings": 4096, "beta_fast": 32, "beta_slow": 1}
_DEFAULTS = _ALWAYS | _PLAIN_ATTENTION | _LATENT_ATTENTION | _YARN | _EXPERTS | _NEVER
_FLAGS = {"layernorm_epsilon": "--norm-epsilon", "add_bias_linear": "--disable-bias-linear"}
#: Megatron has no flags for these.
_LLAMA3 = {"low_freq_factor": 1, "high_freq_factor": 4, "original_max_position_embeddings": 8192}
#: The patch rope_scaling_factor leaves this argument, and only releases from 0.20 have the next.
FACTOR_APPLIED, _SINCE_THE_FIX = "rope_scaling_factor_applied", "muon_ns_batch_size"


def of_checkpoint(arguments: dict[str, Any]) -> Architecture:
    """The model that was trained, which is not always the one that its job asked for."""
    found = of_arguments(arguments)
    factor = found.get("rope_scaling_factor", 8)
    if factor != 8 and not {FACTOR_APPLIED, _SINCE_THE_FIX} & arguments.keys():
        log.warn_once(
            f"The job had --rope-scaling-factor {factor:g}, which stock Megatron ignores up to "
            "0.19. The model was trained with 8, and is exported so."
        )
        found["rope_scaling_factor"] = 8.0
    return found


def of_arguments(arguments: dict[str, Any]) -> Architecture:
    """Leaves out what has no effect, and spells each setting in one way."""
    given = {name: value for name, value in arguments.items() if value is not None}
    given.setdefault("layernorm_epsilon", given.get("norm_epsilon"))  # Its name until 0.15.
    found: Architecture = {name: given.get(name, default) for name, default in _DEFAULTS.items()}
    found |= {name: _NEVER[name] for name in _NEVER if not found[name]}
    found["add_qkv_bias"] |= found["add_bias_linear"]
    if not given.get("group_query_attention"):
        found["num_query_groups"] = found["num_attention_heads"]
    if isinstance(found["moe_layer_freq"], list) and all(found["moe_layer_freq"]):
        found["moe_layer_freq"] = 1
    unused = [*(_PLAIN_ATTENTION if found["multi_latent_attention"] else _LATENT_ATTENTION)]
    unused += ["rope_scaling_factor"] * (not found["use_rope_scaling"])
    if found["multi_latent_attention"]:
        found["rope_type"] = found["rope_type"] or "yarn"
    if not found["multi_latent_attention"] or found["rope_type"] != "yarn":
        unused += _YARN
    if not found["num_experts"]:
        unused += _EXPERTS
    elif found["moe_layer_freq"] == 1:
        unused.append("ffn_hidden_size")
    if found["num_experts"] and found["moe_router_score_function"] == "sigmoid":
        unused.append("moe_router_pre_softmax")
    return {name: value for name, value in found.items() if name not in unused}


def of_model(config: Any) -> Architecture:
    """Of mcore-bridge's ModelConfig, whose fields mostly have the names of the arguments."""
    source = config.hf_config
    _refuse_what_would_change(source)
    arguments = {name: getattr(config, name, None) for name in _DEFAULTS}
    arguments |= {"num_experts": config.num_moe_experts, "group_query_attention": True}
    arguments["rotary_percent"] = config.partial_rotary_factor
    arguments["rotary_base"] = round(config.rotary_base)  # The flag takes an integer.
    return of_arguments(arguments | _rope(source.rope_parameters, config.multi_latent_attention))


def _rope(rope: dict[str, Any], is_latent: bool) -> Architecture:
    kind = rope["rope_type"]
    if kind == "default":
        return {"rope_type": "rope"}
    if kind == "llama3" and not is_latent and rope.items() >= _LLAMA3.items():
        return {"use_rope_scaling": True, "rope_scaling_factor": float(rope["factor"])}
    scales = {name: rope.get(name) for name in ("mscale", "mscale_all_dim")}
    is_plain = (_YARN | rope).items() >= _YARN.items() and not rope.get("attention_factor")
    if kind == "yarn" and is_latent and is_plain and all(scales.values()):
        return {"rope_type": "yarn", "rotary_scaling_factor": rope["factor"], **scales, **_YARN}
    raise UnsupportedError(
        f"pretrain_gpt.py has no flags for the rotary embedding {rope}. Train this model with "
        "ms-swift, or remove the scaling from config.json."
    )


def _refuse_what_would_change(source: Any) -> None:
    def setting(name: str, default: Any = None) -> Any:
        return getattr(source, name, default)

    is_grouped = (setting("n_group") or 1) > 1
    unsupported = {
        "hidden_act": source.hidden_act != "silu",
        "use_sliding_window": "sliding_attention" in (setting("layer_types") or ())
        or setting("use_sliding_window"),
        "quantization_config": setting("quantization_config"),
        "mlp_only_layers": setting("mlp_only_layers"),
        "decoder_sparse_step": setting("decoder_sparse_step", 1) != 1,
        "rope_interleave": not setting("rope_interleave", True),
        "partial_rotary_factor": source.model_type != "glm4_moe"
        and source.rope_parameters.get("partial_rotary_factor", 1) != 1,
        # The bridge converts the biases of queries, keys and values, but not a dense MLP's. Without
        # those, Megatron has none for the attention's output.
        "mlp_bias": setting("mlp_bias"),
        "attention_bias": source.model_type != "glm4_moe" and setting("attention_bias"),
        # transformers' latent norms always have this one.
        "rms_norm_eps": setting("kv_lora_rank") and source.rms_norm_eps != 1e-6,
        # It scores a group by its two best experts, and Megatron by this many.
        "topk_group": is_grouped and source.num_experts_per_tok // source.topk_group != 2,
    }
    for name, is_unsupported in unsupported.items():
        if is_unsupported:
            raise UnsupportedError(
                f"a {source.model_type} with {name}={setting(name)!r} would not be the same model "
                "after a conversion. Train it with transformers."
            )


def flags_of(architecture: Architecture) -> list[str]:
    flags = []
    for name, value in architecture.items():
        if value != _DEFAULTS[name]:
            flags.append(_flag(name))
            flags += [] if isinstance(value, bool) else [str(value).replace(" ", "")]
    return flags + ["--group-query-attention"] * ("num_query_groups" in architecture)


def differences(checkpoint: Architecture, config: Architecture) -> list[str]:
    return [
        f"{name} is {value} in the checkpoint and {config.get(name)} in the config"
        for name, value in checkpoint.items()
        if value != config.get(name)
    ]


def _flag(name: str) -> str:
    return _FLAGS.get(name, f"--{name.replace('_', '-')}")


def config_fields(architecture: Architecture) -> dict[str, Any]:
    """The fields that any of the families' configs may have."""
    own = (_DEFAULTS | architecture).__getitem__
    rope = {"rope_type": "default", "rope_theta": own("rotary_base")}
    if own("use_rope_scaling"):
        rope |= {"rope_type": "llama3", "factor": own("rope_scaling_factor"), **_LLAMA3}
    elif own("rope_type") == "yarn":
        rope |= {"rope_type": "yarn", "factor": own("rotary_scaling_factor"), **_YARN}
        rope |= {name: own(name) for name in ("mscale", "mscale_all_dim")}
    layers, shared = own("moe_layer_freq"), own("moe_shared_expert_intermediate_size") or 0
    return {
        "num_hidden_layers": own("num_layers"),
        "hidden_size": own("hidden_size"),
        "intermediate_size": own("ffn_hidden_size") or own("moe_ffn_hidden_size"),
        "num_attention_heads": own("num_attention_heads"),
        "num_key_value_heads": own("num_query_groups") or own("num_attention_heads"),
        "head_dim": own("kv_channels") or own("qk_pos_emb_head_dim"),
        "rms_norm_eps": own("layernorm_epsilon"),
        "rope_parameters": rope,
        "partial_rotary_factor": own("rotary_percent"),
        "tie_word_embeddings": not own("untie_embeddings_and_output_weights"),
        "attention_bias": own("add_qkv_bias"),
        "qkv_bias": own("add_qkv_bias"),
        "use_qk_norm": own("qk_layernorm"),
        **{name: own(name) for name in ("q_lora_rank", "kv_lora_rank", "v_head_dim")},
        "qk_nope_head_dim": own("qk_head_dim"),
        "qk_rope_head_dim": own("qk_pos_emb_head_dim"),
        "num_experts": own("num_experts"),
        "n_routed_experts": own("num_experts"),
        "num_experts_per_tok": own("moe_router_topk"),
        "moe_intermediate_size": own("moe_ffn_hidden_size"),
        "shared_expert_intermediate_size": shared,
        "n_shared_experts": shared // (own("moe_ffn_hidden_size") or 1),
        "first_k_dense_replace": layers.count(0) if isinstance(layers, list) else 0,
        "norm_topk_prob": not own("moe_router_pre_softmax"),
        "routed_scaling_factor": own("moe_router_topk_scaling_factor"),
        "n_group": own("moe_router_num_groups"),
        "topk_group": own("moe_router_group_topk"),
        **dict.fromkeys(["bos_token_id", "eos_token_id", "pad_token_id"]),
    }
