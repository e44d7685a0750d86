"""A few layers of published models at full size, as keywords of Megatron's config."""

from __future__ import annotations

from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

from npu_adapter.emulator.rates import CHIP_RATES


@dataclass(frozen=True)
class Job:
    config: dict[str, Any]
    tokens: int = 4096
    vocabulary: int = 151936
    #: Further keywords of the model.
    model: dict[str, Any] = field(default_factory=dict)
    #: A step of the inference engine with this many requests, and not a training step.
    requests: int = 0
    #: The layer spec.
    spec: str = "te"

    @property
    def layers(self) -> int:
        return self.config["num_layers"]

    @property
    def ranks(self) -> int:
        sizes = ("tensor_model", "context", "expert_model")
        tensor, context, expert = (self.config.get(f"{size}_parallel_size", 1) for size in sizes)
        return tensor * max(context, expert)

    def but(self, **config: Any) -> Job:
        return replace(self, config=self.config | config)

    def on_one_rank(self) -> Job:
        """With the experts that each rank has."""
        if self.ranks == 1:
            return self
        experts = self.config["num_moe_experts"] // self.ranks
        return self.but(num_moe_experts=experts, expert_model_parallel_size=1)

    def shrunk(self, by: int) -> Job:
        widths = ("hidden_size", "ffn_hidden_size", "moe_ffn_hidden_size", "kv_channels")
        narrow = self.but(**{key: self.config[key] // by for key in widths if key in self.config})
        return replace(narrow, tokens=32, vocabulary=32)


def _experts(count: int, chosen: int, width: int) -> dict[str, Any]:
    return {
        "num_moe_experts": count,
        "moe_router_topk": chosen,
        "moe_ffn_hidden_size": width,
        "moe_grouped_gemm": True,
        "moe_token_dispatcher_type": "alltoall",
        "moe_aux_loss_coeff": 1e-3,
        "expert_model_parallel_size": 8,
    }


def _sizes(layers: int, hidden: int, heads: int, key_heads: int, head: int) -> dict[str, Any]:
    return {
        "num_layers": layers,
        "hidden_size": hidden,
        "ffn_hidden_size": 4 * hidden,
        "num_attention_heads": heads,
        "num_query_groups": key_heads,
        "kv_channels": head,
    }


_DENSE = Job(_sizes(2, 4096, 32, 8, 128)).but(ffn_hidden_size=12288, qk_layernorm=True)
_MOE = Job(_sizes(2, 2048, 32, 4, 128) | _experts(128, 8, 768)).but(qk_layernorm=True)
_NEXT = Job(
    _sizes(4, 2048, 16, 2, 256) | _experts(512, 10, 512), model={"rotary_percent": 0.25}
).but(
    qk_layernorm=True,
    attention_output_gate=True,
    layernorm_zero_centered_gamma=True,
    experimental_attention_variant="gated_delta_net",
    linear_attention_freq=4,
    linear_conv_kernel_dim=4,
    linear_key_head_dim=128,
    linear_value_head_dim=128,
    linear_num_key_heads=16,
    linear_num_value_heads=32,
    moe_shared_expert_intermediate_size=512,
    moe_shared_expert_gate=True,
)
_MAMBA = Job(
    _sizes(1, 4096, 32, 32, 128) | {"is_hybrid_model": True},
    tokens=8192,
    vocabulary=131072,
    model={"hybrid_layer_pattern": "M", "position_embedding_type": "none"},
)
_GPT_OSS = Job(_sizes(2, 2880, 64, 8, 64) | _experts(32, 4, 2880), vocabulary=201088).but(
    add_bias_linear=True,
    softmax_type="learnable",
    window_size=(127, 0),
    window_attn_skip_freq=2,
    activation_func="quick_gelu",
    glu_linear_offset=1.0,
    activation_func_clamp_value=7.0,
    moe_router_load_balancing_type="none",
    moe_aux_loss_coeff=0.0,
    bias_dropout_fusion=False,
)
_MLA = Job(_sizes(1, 7168, 128, 128, 128), tokens=32768, vocabulary=129280).but(
    ffn_hidden_size=18432,
    multi_latent_attention=True,
    q_lora_rank=1536,
    kv_lora_rank=512,
    qk_head_dim=128,
    qk_pos_emb_head_dim=64,
    v_head_dim=128,
    qk_layernorm=True,
    rope_type="yarn",
    rotary_scaling_factor=40,
)
_DSA = _MLA.but(
    experimental_attention_variant="dsa",
    dsa_indexer_n_heads=64,
    dsa_indexer_head_dim=128,
    dsa_indexer_topk=2048,
    dsa_indexer_loss_coeff=1e-3,
    apply_rope_fusion=False,
)

JOBS = {
    "qwen3-8b": _DENSE,
    "qwen3-30b": _MOE,
    "qwen3-30b-fp32-router": _MOE.but(moe_router_dtype="fp32"),
    "qwen3-30b-one-rank": _MOE.on_one_rank(),
    "qwen3-next-4k": _NEXT,
    "mamba2": _MAMBA,
    "gpt-oss": _GPT_OSS,
    "mla-dense-32k": _MLA,
    "dsa-32k": _DSA,
    "dsa-32k-sparse-loss": _DSA.but(dsa_indexer_use_sparse_loss=True),
    "decode": replace(_DENSE, tokens=256, requests=32),
    "decode-one-layer": replace(_DENSE.but(num_layers=1), tokens=256, requests=32),
}
#: These run on real values, since the host's work in a layer does not depend on its size.
HOST_JOBS = {
    "host-dense": _DENSE.shrunk(64),
    "host-16-experts": _MOE.on_one_rank().shrunk(64),
    "host-64-experts": _MOE.on_one_rank().shrunk(64).but(num_moe_experts=64),
}


class WholeModel(NamedTuple):
    title: str
    job: Job
    layers: int
    #: Sequences in a step of MindSpeed-LLM's recipe, which share one step of the optimizer.
    batch: int

    @property
    def parameters(self) -> int:
        return self._weights(self.job.config.get("num_moe_experts", 1), tables=2)

    @property
    def matmul_seconds(self) -> float:
        """Causal attention has 2 products forward and 5 backward, each halved."""
        job, config = self.job, self.job.config
        flops = 6 * job.tokens * self._weights(config.get("moe_router_topk", 1), tables=1)
        width = config["num_attention_heads"] * config["kv_channels"]
        flops += self.layers * 7 * job.tokens**2 * width
        return CHIP_RATES["A2"].matmul_seconds(flops, "bfloat16")

    def _weights(self, experts: int, tables: int) -> int:
        config = self.job.config
        heads = config["num_attention_heads"] + config["num_query_groups"]
        mlp = 3 * config.get("moe_ffn_hidden_size", config["ffn_hidden_size"]) * experts
        layer = 2 * heads * config["kv_channels"] + config.get("num_moe_experts", 0) + mlp
        return config["hidden_size"] * (self.layers * layer + tables * self.job.vocabulary)


QWEN = {
    "qwen3-8b": WholeModel("Qwen3-8B", _DENSE, layers=36, batch=64),
    "qwen3-30b": WholeModel("Qwen3-30B-A3B", _MOE, layers=48, batch=256),
}
