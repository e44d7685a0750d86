"""A tiny model of each family, with the features of its published ones."""

import copy
from dataclasses import dataclass, field

import torch
import transformers

from tests.frameworks.ms_swift.inputs import EXPERTS, MODELS, SHAPE, byte_tokenizer

# The tokens that follow the bytes and the three of ChatML.
MARKS = ["<|image_pad|>", "<|video_pad|>", "<|vision_start|>", "<|vision_end|>", "<|image|>"]
MARKS += ["<|video|>", "<|audio|>", "<|audio>", "<audio|>"]
MARKS += ["<|begin_of_image|>", "<|end_of_image|>", "<|begin_of_video|>", "<|end_of_video|>"]
ID = {mark: 259 + index for index, mark in enumerate(MARKS)}


@dataclass(frozen=True)
class Family:
    """`flags` are those that a user must give, and `cp_flags` those for context parallelism,
    or None if that is refused. `since` is the first Megatron that it is tested on."""

    kind: str
    config: dict
    flags: dict = field(default_factory=dict)
    since: str = "0.16"
    images: str = ""
    cp_flags: dict | None = field(default_factory=dict)

    @property
    def has_delta_net(self):
        return "linear_num_key_heads" in self.config.get("text_config", self.config)

    @property
    def has_experts(self):
        return any("expert" in name for name in self.config.get("text_config", self.config))


PADDED = {"padding_free": "false"}
TEXT = {**SHAPE, "bos_token_id": None, "eos_token_id": 258, "pad_token_id": 256}
ROUTED = {"n_routed_experts": 8, "num_experts_per_tok": 2, "moe_intermediate_size": 48}
ROUTED |= {"n_shared_experts": 1, "first_k_dense_replace": 1, "routed_scaling_factor": 2.5}
GROUPED = {
    **ROUTED,
    "n_routed_experts": 16,
    "num_experts_per_tok": 4,
    "n_group": 4,
    "topk_group": 2,
}
LATENT = {name: value for name, value in TEXT.items() if name != "head_dim"}
LATENT |= {"num_key_value_heads": 4, "q_lora_rank": 48, "kv_lora_rank": 32, "v_head_dim": 16}
LATENT |= {"qk_nope_head_dim": 16, "qk_rope_head_dim": 8}
# Enough heads that no two keys tie at a score of zero.
INDEXER = {"index_topk": 24, "index_head_dim": 16, "index_n_heads": 32}
SPARSE = {"since": "0.19", "cp_flags": {"cp_comm_type": "allgather"}}
YARN = MODELS["qwen3-yarn"]["rope_parameters"]
DEEPSEEK_YARN = {"rope_parameters": {**YARN, "mscale": 1.0, "mscale_all_dim": 1.0}}
LLAMA_ROPE = {**YARN, "rope_type": "llama3", "low_freq_factor": 1.0, "high_freq_factor": 4.0}
DELTA_NET = {name: value for name, value in MODELS["qwen3_next"].items() if "linear_" in name}
DELTA_NET |= {"layer_types": ["linear_attention", "full_attention"], "full_attention_interval": 2}
DELTA_NET |= {"head_dim": 32}
SHARED = {**EXPERTS, "shared_expert_intermediate_size": 48}
MAMBA = {"mamba_num_heads": 8, "mamba_head_dim": 16, "ssm_state_size": 16, "n_groups": 2}
MAMBA |= {"chunk_size": 16, "use_mamba_kernels": False, "moe_shared_expert_intermediate_size": 48}

QWEN_VISION = {"depth": 2, "hidden_size": 32, "intermediate_size": 48, "num_heads": 2}
QWEN_VISION |= {"patch_size": 14, "out_hidden_size": 64, "initializer_range": 0.1}
QWEN3_VISION = {**QWEN_VISION, "num_position_embeddings": 16}
DEEPSTACK = {**QWEN3_VISION, "deepstack_visual_indexes": [0]}
SMALL_VISION = {"hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 1}
SMALL_VISION |= {"num_attention_heads": 2, "initializer_range": 0.1}


def qwen_with_images(kind, text, vision, sections, **rope):
    rope |= {"rope_type": "default", "rope_theta": 1e4, "mrope_section": sections}
    names = ("image_token_id", "video_token_id", "vision_start_token_id", "vision_end_token_id")
    config = {"text_config": {**TEXT, **text, "rope_parameters": rope}, "vision_config": vision}
    return Family(kind, config | dict(zip(names, ID.values(), strict=False)), images="qwen")


def qwen3_with_images(kind, text, vision=QWEN3_VISION, sections=(2, 1, 1), share=0.25):
    rope = {"mrope_interleaved": True, "partial_rotary_factor": share}
    return qwen_with_images(kind, text, vision, list(sections), **rope)


def glm_with_images(kind, text):
    rope = {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [2, 1, 1]}
    rope["partial_rotary_factor"] = 0.5
    config = {"text_config": {**TEXT, **text, "rope_parameters": rope}}
    config["vision_config"] = {**QWEN_VISION, "image_size": 56}
    for medium in ("image", "video"):
        config[f"{medium}_token_id"] = ID[f"<|{medium}|>"]
        config[f"{medium}_start_token_id"] = ID[f"<|begin_of_{medium}|>"]
        config[f"{medium}_end_token_id"] = ID[f"<|end_of_{medium}|>"]
    return Family(kind, config, images="glm")


def gemma4(flags, **text):
    text |= {"sliding_window": 24, "global_head_dim": 32, "final_logit_softcapping": 3.0}
    text |= {"num_hidden_layers": len(text["layer_types"]), "vocab_size_per_layer_input": 384}
    vision = {**SMALL_VISION, "num_key_value_heads": 2, "head_dim": 16, "patch_size": 2}
    config = {"text_config": {**TEXT, **text}}
    config["vision_config"] = {**vision, "pooling_kernel_size": 2, "position_embedding_size": 64}
    config |= {f"{kind}_token_id": ID[f"<|{kind}|>"] for kind in ("image", "video", "audio")}
    return Family("gemma4", config, flags, images="gemma", cp_flags=None)


GEMMA_LAYERS = ["sliding_attention", "full_attention"]
LLAMA4 = {
    "text_config": {**TEXT, "num_hidden_layers": 4, "num_local_experts": 4}
    | {"intermediate_size": 48, "intermediate_size_mlp": 96, "interleave_moe_layer_step": 2},
    "vision_config": {**SMALL_VISION, "image_size": 336, "patch_size": 84}
    | {"intermediate_size": 128, "projector_input_dim": 32, "projector_output_dim": 32}
    | {"vision_output_dim": 32},
}

FAMILIES = {
    "Qwen2": Family("qwen2", TEXT),
    "Qwen2-MoE": Family("qwen2_moe", {**TEXT, **SHARED}),
    "Qwen3": Family("qwen3", {**TEXT, "tie_word_embeddings": True, "rope_parameters": YARN}),
    "Qwen3-MoE": Family("qwen3_moe", {**TEXT, **MODELS["qwen3_moe"]}),
    "Qwen3-Next": Family("qwen3_next", {**TEXT, **DELTA_NET, **SHARED}),
    "Llama-3": Family("llama", {**TEXT, "rope_parameters": LLAMA_ROPE}),
    "Llama-4": Family("llama4", LLAMA4, {**PADDED, "vit_attn_impl": "sdpa"}),
    "DeepSeek-V2-Lite": Family("deepseek_v2", {**LATENT, **ROUTED, "q_lora_rank": None}),
    "DeepSeek-V3": Family("deepseek_v3", {**LATENT, **GROUPED, **DEEPSEEK_YARN}),
    "DeepSeek-V3.2": Family(
        "deepseek_v32", {**LATENT, **GROUPED, **DEEPSEEK_YARN, **INDEXER}, **SPARSE
    ),
    "GLM-4": Family("glm4", TEXT),
    "GLM-4.5": Family("glm4_moe", {**TEXT, **ROUTED, "use_qk_norm": True, "attention_bias": True}),
    "GLM-4.7-Flash": Family("glm4_moe_lite", {**LATENT, **ROUTED, "first_k_dense_replace": None}),
    "GLM-5": Family(
        "glm_moe_dsa",
        {**LATENT, **ROUTED, **INDEXER, "indexer_rope_interleave": True},
        **SPARSE,
    ),
    "gpt-oss": Family(
        "gpt_oss",
        {**TEXT, **MODELS["gpt_oss"], "sliding_window": 24},
        {"attention_backend": "fused"},
    ),
    "MiniMax-M2": Family("minimax_m2", {**TEXT, **MODELS["minimax_m2"]}),
    "OLMoE": Family("olmoe", {**TEXT, "num_experts": 8, "num_experts_per_tok": 2}),
    "dots1": Family("dots1", {**TEXT, **ROUTED, "norm_topk_prob": True}),
    "ERNIE-4.5": Family("ernie4_5", TEXT),
    "ERNIE-4.5-MoE": Family("ernie4_5_moe", {**TEXT, **MODELS["ernie4_5_moe"]}),
    "Hy3": Family("hy_v3", {**TEXT, **EXPERTS}),
    "Nemotron-H": Family(
        "nemotron_h",
        {**TEXT, **ROUTED, **MAMBA, "num_hidden_layers": 4, "first_k_dense_replace": None},
        since="0.19",
    ),
    "Qwen2.5-VL": qwen_with_images(
        "qwen2_5_vl",
        {},
        {**QWEN_VISION, "fullatt_block_indexes": [1], "window_size": 56},
        [4, 2, 2],
    ),
    "Qwen3-VL": qwen3_with_images("qwen3_vl", {}, DEEPSTACK, (4, 2, 2), 1.0),
    "Qwen3-VL-MoE": qwen3_with_images("qwen3_vl_moe", EXPERTS, DEEPSTACK, (4, 2, 2), 1.0),
    "Qwen3.5": qwen3_with_images("qwen3_5", DELTA_NET),
    "Qwen3.5-MoE": qwen3_with_images("qwen3_5_moe", {**DELTA_NET, **SHARED}),
    "GLM-4.1V": glm_with_images("glm4v", {"attention_bias": True}),
    "GLM-4.5V": glm_with_images("glm4v_moe", ROUTED),
    "Gemma-4-E4B": gemma4(
        PADDED,
        layer_types=2 * GEMMA_LAYERS,
        hidden_size_per_layer_input=16,
        num_kv_shared_layers=2,
        use_double_wide_mlp=True,
    ),
    "Gemma-4-26B": gemma4(
        {**PADDED, "attention_backend": "unfused"},
        layer_types=GEMMA_LAYERS,
        hidden_size_per_layer_input=0,
        attention_k_eq_v=True,
        num_global_key_value_heads=2,
        use_bidirectional_attention="vision",
        enable_moe_block=True,
        num_experts=8,
        top_k_experts=2,
        moe_intermediate_size=48,
    ),
}


def model_class(config):
    if hasattr(config, "vision_config"):
        return transformers.AutoModelForImageTextToText
    return transformers.AutoModelForCausalLM


def write(family, folder, seed=0):
    torch.manual_seed(seed)
    config = transformers.AutoConfig.for_model(family.kind, **copy.deepcopy(family.config))
    model = model_class(config).from_config(config, dtype=torch.float32)
    # A norm of ones, or a bias of zeros, would hide that it is misplaced.
    for name, tensor in model.state_dict().items():
        if tensor.is_floating_point() and (tensor == tensor.flatten()[0]).all():
            tensor += 0.1 * torch.randn(tensor.shape)
        # Gemma 4 does not scale its scores. Left so, transformers in fp32 is 1e-4 off float64.
        if family.kind == "gemma4" and name.endswith("q_norm.weight"):
            tensor /= len(tensor) ** 0.5
    model.save_pretrained(folder)
    processor(family).save_pretrained(folder)


def processor(family):
    if family.images == "qwen":
        kind = "Qwen2_5_VL" if family.kind == "qwen2_5_vl" else "Qwen3VL"
        return getattr(transformers, f"{kind}Processor")(
            image_processor=transformers.Qwen2VLImageProcessor(),
            tokenizer=byte_tokenizer(*MARKS),
            video_processor=transformers.Qwen2VLVideoProcessor(),
        )
    if family.images == "glm":
        return transformers.Glm4vProcessor(
            transformers.Glm4vImageProcessor(size={"shortest_edge": 784, "longest_edge": 10**6}),
            byte_tokenizer(*MARKS),
            transformers.Glm4vVideoProcessor(),
        )
    if family.images == "gemma":
        named = {"image": "<|image|>", "boi": "<|vision_start|>", "eoi": "<|vision_end|>"}
        named |= {"audio": "<|audio|>", "boa": "<|audio>", "eoa": "<audio|>"}
        named = {f"{name}_token": mark for name, mark in named.items()}
        return transformers.Gemma4Processor(
            transformers.Gemma4AudioFeatureExtractor(),
            transformers.Gemma4ImageProcessor(
                patch_size=2, pooling_kernel_size=2, max_soft_tokens=70
            ),
            byte_tokenizer(*MARKS, extra_special_tokens=named),
            transformers.Gemma4VideoProcessor(),
        )
    return byte_tokenizer()
