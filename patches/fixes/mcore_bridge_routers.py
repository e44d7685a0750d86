"""DeepSeek-V3 and MiniMax-M2 route by a softmax when their config names no `scoring_func`, and the
second loses the norms of its queries and keys without `use_qk_norm`. A sigmoid router ignores
`norm_topk_prob=false`, which is refused.
"""

from typing import Any

from npu_adapter.errors import UnsupportedError
from npu_adapter.patching import Fix, Framework, Original, Patch, Target, around

# What these models always do. The published configs say it, but transformers' own do not.
_IMPLIED: dict[str, dict[str, Any]] = {
    "deepseek_v3": {"moe_router_score_function": "sigmoid"},
    "minimax_m2": {"moe_router_score_function": "sigmoid", "qk_layernorm": True},
}
_NORMALIZED = ("deepseek_v3", "dots1", "glm4_moe", "glm4_moe_lite")

PATCH = Patch(
    "mcore_bridge_routers",
    "Reads the router settings that a Hugging Face config only implies.",
    [
        Target(
            "mcore_bridge.config.parser:_convert_config(config, ...)",
            around(f"{__name__}:with_implied_settings"),
        )
    ],
    framework=Framework("mcore_bridge", "mcore-bridge", oldest="1.6", newest="1.6"),
    fix=Fix([], "Without `scoring_func`, DeepSeek-V3 and MiniMax-M2 route by a softmax."),
)


def with_implied_settings(
    original: Original, config: Any, *args: Any, **kwargs: Any
) -> dict[str, Any]:
    kind = getattr(config, "model_type", "")
    if kind in _NORMALIZED and not config.norm_topk_prob and config.num_experts_per_tok > 1:
        raise UnsupportedError(
            f"This {kind} has norm_topk_prob=false, but Megatron's sigmoid router always "
            "normalises the experts' weights. Use ms-swift's transformers backend."
        )
    return {**_IMPLIED.get(kind, {}), **original(config, *args, **kwargs)}
