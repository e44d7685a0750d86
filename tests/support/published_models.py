"""Published models at their full widths, with one layer of each kind that they have.

The sizes are from Megatron-LM's examples (post_training/modelopt/conf and gpt3), Megatron-Bridge's
providers for Llama 3.1 405B and Gemma 3, and the default configs of transformers for the others.
"""

import dataclasses

import torch


@dataclasses.dataclass(frozen=True)
class Model:
    vocabulary: int
    #: Keywords for the config. A text in `activation_func` names one of Megatron's functions.
    config: dict
    #: Keywords for the model.
    model: dict = dataclasses.field(default_factory=dict)


def sizes(hidden, feed_forward, heads, key_heads, head_size=128):
    return {
        "num_layers": 1,
        "hidden_size": hidden,
        "ffn_hidden_size": feed_forward,
        "num_attention_heads": heads,
        "num_query_groups": key_heads,
        "kv_channels": head_size,
        "normalization": "RMSNorm",
        "gated_linear_unit": True,
        "activation_func": torch.nn.functional.silu,
        "add_bias_linear": False,
        "hidden_dropout": 0.0,
        "attention_dropout": 0.0,
    }


def experts(count, top_k, width, shared=None):
    return {
        "num_moe_experts": count,
        "moe_router_topk": top_k,
        "moe_ffn_hidden_size": width,
        "moe_shared_expert_intermediate_size": shared,
        "moe_grouped_gemm": True,
        "moe_aux_loss_coeff": 1e-3,
    }


def latent(query_rank):
    return {
        "multi_latent_attention": True,
        "q_lora_rank": query_rank,
        "kv_lora_rank": 512,
        "qk_head_dim": 128,
        "qk_pos_emb_head_dim": 64,
        "v_head_dim": 128,
        "qk_layernorm": True,
        "rotary_scaling_factor": 40,
        "moe_router_load_balancing_type": "seq_aux_loss",
    }


def gemma(window):
    return {
        "num_layers": 2,
        "window_size": (window - 1, 0),
        "window_attn_skip_freq": 2,
        "activation_func": "fast_gelu",
        "bias_activation_fusion": False,
        "layernorm_zero_centered_gamma": True,
        **QK_NORM,
    }


TIED = {"share_embeddings_and_output_weights": True}
QK_NORM = {"qk_layernorm": True}
FIRST_DENSE = {"num_layers": 2, "moe_layer_freq": [0, 1]}
SIGMOID = {
    "moe_router_score_function": "sigmoid",
    "moe_router_enable_expert_bias": True,
    "moe_router_dtype": "fp32",
}
NO_GATE = {"gated_linear_unit": False}

MODELS = {
    "Llama-3.1-8B": Model(128256, sizes(4096, 14336, 32, 8), {"rope_scaling": True}),
    "Llama-3.1-405B": Model(128256, sizes(16384, 53248, 128, 8), {"rope_scaling": True}),
    "Llama-4-Scout": Model(
        202048,
        sizes(5120, 16384, 40, 8)
        | experts(16, 1, 8192, shared=8192)
        | {"moe_router_score_function": "sigmoid", "rotary_interleaved": True},
    ),
    "Qwen3-0.6B": Model(151936, sizes(1024, 3072, 16, 8) | QK_NORM, TIED),
    "Qwen3-8B": Model(151936, sizes(4096, 12288, 32, 8) | QK_NORM),
    "Qwen3-235B-A22B": Model(151936, sizes(4096, 12288, 64, 4) | QK_NORM | experts(128, 8, 1536)),
    "Qwen3-Next-80B-A3B": Model(
        151936,
        sizes(2048, 5632, 16, 2, 256)
        | QK_NORM
        | experts(512, 10, 512, shared=512)
        | {
            "num_layers": 2,
            "experimental_attention_variant": "gated_delta_net",
            "linear_attention_freq": [1, 0],
            "linear_conv_kernel_dim": 4,
            "linear_key_head_dim": 128,
            "linear_value_head_dim": 128,
            "linear_num_key_heads": 16,
            "linear_num_value_heads": 32,
            "attention_output_gate": True,
            "moe_shared_expert_gate": True,
            "layernorm_zero_centered_gamma": True,
        },
        {"rotary_percent": 0.25},
    ),
    "DeepSeek-V3": Model(
        129280,
        sizes(7168, 18432, 128, 128)
        | latent(1536)
        | experts(256, 8, 2048, shared=2048)
        | FIRST_DENSE
        | SIGMOID
        | {
            "moe_router_num_groups": 8,
            "moe_router_group_topk": 4,
            "moe_router_topk_scaling_factor": 2.5,
            "mtp_num_layers": 1,
            "mtp_loss_scaling_factor": 0.1,
        },
    ),
    "DeepSeek-V2-Lite": Model(
        102400,
        sizes(2048, 10944, 16, 16)
        | latent(None)
        | experts(64, 6, 1408, shared=2816)
        | FIRST_DENSE
        | {"moe_router_pre_softmax": True},
    ),
    "GLM-4.5-Air": Model(
        151552,
        sizes(4096, 10944, 96, 8)
        | experts(128, 8, 1408, shared=1408)
        | FIRST_DENSE
        | SIGMOID
        | {"add_qkv_bias": True},
        {"rotary_percent": 0.5},
    ),
    "Mixtral-8x7B": Model(32000, sizes(4096, 14336, 32, 8) | experts(8, 2, 14336)),
    "gpt-oss-120b": Model(
        201088,
        sizes(2880, 2880, 64, 8, 64)
        | experts(128, 4, 2880)
        | {
            "num_layers": 2,
            "window_size": (127, 0),
            "window_attn_skip_freq": 2,
            "softmax_type": "learnable",
            "add_bias_linear": True,
            "activation_func": "quick_gelu",
            "glu_linear_offset": 1.0,
            "activation_func_clamp_value": 7.0,
            "bias_dropout_fusion": False,
            "moe_router_dtype": "fp32",
        },
    ),
    "Gemma-3-1B": Model(262144, sizes(1152, 6912, 4, 1, 256) | gemma(512), TIED),
    "Gemma-3-27B": Model(262208, sizes(5376, 21504, 32, 16) | gemma(1024), TIED),
    "Nemotron-H-8B": Model(
        131072,
        sizes(4096, 21504, 32, 8)
        | NO_GATE
        | {
            "num_layers": 3,
            "is_hybrid_model": True,
            "activation_func": "squared_relu",
            "bias_activation_fusion": False,
            "mamba_num_heads": 128,
            "mamba_head_dim": 64,
            "mamba_num_groups": 8,
            "mamba_state_dim": 128,
        },
        {"position_embedding_type": "none"},
    ),
    "GPT-3-175B": Model(
        50257,
        sizes(12288, 49152, 96, 96)
        | NO_GATE
        | {
            "normalization": "LayerNorm",
            "activation_func": torch.nn.functional.gelu,
            "add_bias_linear": True,
            "hidden_dropout": 0.1,
            "attention_dropout": 0.1,
        },
        {"position_embedding_type": "learned_absolute", **TIED},
    ),
}
