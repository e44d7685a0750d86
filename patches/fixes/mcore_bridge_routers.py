"""mcore-bridge needs settings that the published configs spell out, and that transformers' own only
imply. Without them a model routes by a softmax, or loses the norms of its queries and keys.
Routers that Megatron's cannot follow are refused.
"""

from typing import Any

from npu_adapter.errors import UnsupportedError
from npu_adapter.patching import Fix, Framework, Original, Patch, Target, around

# What these models always do. The published configs say it, but transformers' own do not.
_IMPLIED: dict[str, dict[str, Any]] = {
    "deepseek_v3": {"moe_router_score_function": "sigmoid"},
    "deepseek_v32": {"moe_router_score_function": "sigmoid"},
    "hy_v3": {"moe_router_score_function": "sigmoid", "qk_layernorm": True},
    "minimax_m2": {"moe_router_score_function": "sigmoid", "qk_layernorm": True},
}
_NORMALIZED = {"deepseek_v3", "deepseek_v32", "dots1", "glm4_moe", "glm4_moe_lite", "glm_moe_dsa"}
_NORMALIZED |= {"glm4v_moe_text", "nemotron_h"}

PATCH = Patch(
    "mcore_bridge_routers",
    "Reads the router settings that a Hugging Face config only implies.",
    [
        Target(
            "mcore_bridge.config.parser:_convert_config(config, ...)",
            around(f"{__name__}:with_implied_settings"),
        ),
    ],
    framework=Framework("mcore_bridge", "mcore-bridge", oldest="1.6", newest="1.6"),
    fix=Fix([], "Without `scoring_func`, DeepSeek-V3, Hy3 and MiniMax-M2 route by a softmax."),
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
    implied = dict(_IMPLIED.get(kind, {}))
    if kind in _NORMALIZED or kind == "deepseek_v2":
        _check_groups(config, best=1 if kind == "deepseek_v2" else 2)
    if kind in ("glm4_moe_lite", "hy_v3") and getattr(config, "mlp_layer_types", None):
        implied["first_k_dense_replace"] = config.mlp_layer_types.count("dense")
    return {**implied, **original(config, *args, **kwargs)}


def _check_groups(config: Any, best: int) -> None:
    """The model ranks each group of experts by the sum of its `best` scores."""
    groups, chosen = getattr(config, "n_group", None), getattr(config, "topk_group", None)
    if groups and chosen and chosen < groups and config.num_experts_per_tok // chosen != best:
        raise UnsupportedError(
            f"This {config.model_type} ranks a group of experts by its top {best}, but Megatron "
            f"by its top {config.num_experts_per_tok // chosen} (num_experts_per_tok / "
            "topk_group), so other experts would be chosen. Use ms-swift's transformers backend."
        )
