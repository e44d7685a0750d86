"""The settings of a job, and which of them must be equal for its results to be."""

from __future__ import annotations

import dataclasses
import enum
from typing import Any

#: Other settings may differ. They change the layout, the speed or the rounding, or their effect
#: is compared itself: that of a seed in the weights, and that of a window in the masks.
DECISIVE = """
    params_dtype fp8 fp4 num_layers hidden_size ffn_hidden_size num_attention_heads num_query_groups
    kv_channels vocab_size share_embeddings_and_output_weights normalization layernorm_epsilon
    layernorm_zero_centered_gamma qk_layernorm qk_l2_norm fp32_residual_connection
    apply_residual_connection_post_layernorm add_bias_linear add_qkv_bias gated_linear_unit
    activation_func activation_func_clamp_value glu_linear_offset softmax_scale softmax_type
    attention_output_gate window_attn_skip_freq experimental_attention_variant linear_attention_freq
    position_embedding_type rotary_base rotary_percent rotary_interleaved rotary_scaling
    seq_len_interpolation_factor no_rope_freq mrope_section rope_type rotary_scaling_factor
    original_max_position_embeddings beta_fast beta_slow mscale mscale_all_dim
    multi_latent_attention q_lora_rank kv_lora_rank qk_head_dim qk_pos_emb_head_dim v_head_dim
    num_moe_experts moe_layer_freq moe_ffn_hidden_size moe_shared_expert_intermediate_size
    moe_shared_expert_gate moe_router_topk moe_router_num_groups moe_router_group_topk
    moe_router_pre_softmax moe_router_topk_scaling_factor moe_router_score_function moe_router_dtype
    moe_router_enable_expert_bias moe_router_bias_update_rate moe_router_load_balancing_type
    moe_aux_loss_coeff moe_z_loss_coeff moe_expert_capacity_factor moe_token_drop_policy
    moe_apply_probs_on_input mtp_num_layers mtp_loss_scaling_factor calculate_per_token_loss
    optimizer lr adam_beta1 adam_beta2 adam_eps sgd_momentum weight_decay decoupled_weight_decay
    decoupled_lr clip_grad betas eps momentum
""".split()  # noqa: SIM905
#: Those that a GPTModel holds itself.
_OF_THE_MODEL = """
    vocab_size share_embeddings_and_output_weights position_embedding_type rotary_base
    rotary_percent rotary_scaling
""".split()  # noqa: SIM905


def of_job(model: Any, optimizer: Any) -> dict[str, Any]:
    found = _fields(model.config)
    found |= {name: getattr(model, name) for name in _OF_THE_MODEL if hasattr(model, name)}
    rotation = getattr(model, "rotary_pos_emb", None)
    found["seq_len_interpolation_factor"] = getattr(rotation, "seq_len_interpolation_factor", None)
    if hasattr(optimizer, "defaults"):
        found = {**optimizer.defaults, "optimizer": type(optimizer).__name__.lower(), **found}
    else:
        found = _fields(getattr(optimizer, "config", None)) | found
    plain = {name: _plain(value) for name, value in found.items()}
    # A path or an address would be of no use, and may be private.
    return {k: v for k, v in plain.items() if k in DECISIVE or "/" not in str(v)}


def _fields(config: Any) -> dict[str, Any]:
    fields = dataclasses.fields(config) if dataclasses.is_dataclass(config) else ()
    return {field.name: getattr(config, field.name, None) for field in fields}


def _plain(value: Any) -> Any:
    if isinstance(value, enum.Enum):
        return value.name
    if value is None or isinstance(value, bool | int | float | str):
        return value
    if isinstance(value, list | tuple):
        return [_plain(item) for item in value]
    if type(value).__name__ == "dtype":
        return str(value).removeprefix("torch.")
    return getattr(value, "__name__", type(value).__name__)
