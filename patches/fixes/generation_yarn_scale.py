"""Attention passes YaRN's scale everywhere but to the dynamic context."""

from typing import Any

from npu_adapter.patching import Fix, Original, Patch, Target, around, passed

_CONTEXT = "megatron.core.inference.contexts.dynamic_context:DynamicInferenceContext"

PATCH = Patch(
    "generation_yarn_scale",
    "Applies YaRN's scale in the dynamic engine.",
    [
        Target(
            f"{_CONTEXT}.apply_rotary_emb_{operand}(self, {operand}, {operand}_emb, config, ...)",
            around(f"{__name__}:with_yarn_scale"),
            since="0.15",
            until="0.18",
            shared=True,
        )
        for operand in ("query", "key")
    ],
    after=["rope"],
    fix=Fix([], "The dynamic engine ignores YaRN's scale."),
)


def with_yarn_scale(original: Original, *args: Any, **kwargs: Any) -> Any:
    from megatron.core.models.common.embeddings import yarn_rotary_pos_embedding as yarn

    given = passed(original, args, kwargs)
    if "mscale" not in given:
        kwargs["mscale"] = yarn._yarn_get_concentration_factor_from_config(given["config"])
    return original(*args, **kwargs)
