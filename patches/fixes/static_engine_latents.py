"""The static engine's context is not told that the model caches MLA's latents."""

import functools
from typing import Any

from npu_adapter.patching import Fix, Original, Patch, Target, around, bind

_CONTEXT = "megatron.core.inference.contexts.dynamic_context:DynamicInferenceContext"

PATCH = Patch(
    "static_engine_latents",
    "Runs the static engine with --cache-mla-latents.",
    [
        Target(
            f"{_CONTEXT}.from_config(cls, inference_config, model, ...)",
            around(f"{__name__}:context_from_config"),
            since="0.16",
            until="0.16",
        )
    ],
    fix=Fix([], None),
)


def context_from_config(original: Original, *args: Any, **kwargs: Any) -> Any:
    call = bind(original, args, kwargs)
    config = call.arguments["model"].config
    if getattr(config, "cache_mla_latents", False):
        call.arguments["cls"] = functools.partial(
            call.arguments["cls"],
            cache_mla_latent=True,
            kv_lora_rank=config.kv_lora_rank,
            qk_pos_emb_head_dim=config.qk_pos_emb_head_dim,
        )
    return original(*call.args, **call.kwargs)
