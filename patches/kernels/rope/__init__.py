"""Megatron's fused rotary embedding needs TransformerEngine, so its default flags are refused.
Its own takes a dozen launches, computes cos and sin anew in every layer, and waits for the
device once for each packed sequence. Both become ``npu_rotary_mul``.

Retire it when Megatron lets a backend register its rotary embedding.
"""

from npu_adapter.mcore.micro_batch_targets import MICRO_BATCH
from npu_adapter.mcore.options.conditions import WITHOUT_TE
from npu_adapter.mcore.options.declarations import Accepts, SpeedOnly
from npu_adapter.patching import Patch, Target, around, deferred

_PACKAGE = "megatron.core.models.common.embeddings"
_CONTEXT = "megatron.core.inference.contexts.dynamic_context:DynamicInferenceContext"
_MODULE = f"{_PACKAGE}.rope_utils"

PATCH = Patch(
    "rope",
    "Runs rotary embedding on npu_rotary_mul, and accepts apply_rope_fusion.",
    [
        Target(
            f"{_MODULE}:apply_rotary_pos_emb(t, freqs, config, cu_seqlens, mscale, ...)",
            deferred(f"{__name__}.logic:apply_rotary_pos_emb"),
        ),
        Target(
            f"{_MODULE}:_apply_rotary_pos_emb_bshd(t, freqs, rotary_interleaved, ...)",
            deferred(f"{__name__}.logic:apply_bshd"),
        ),
        Target(
            f"{_MODULE}:_apply_rotary_pos_emb_thd(t, cu_seqlens, freqs, rotary_interleaved, ...)",
            around(f"{__name__}.logic:apply_thd"),
        ),
        *(
            Target(f"{_PACKAGE}.{path}.forward", deferred(f"{__name__}.logic:marking_tables"))
            for path in (
                "rotary_pos_embedding:RotaryEmbedding",
                "yarn_rotary_pos_embedding:YarnRotaryEmbedding",
            )
        ),
        Target(
            f"{_PACKAGE}.rotary_pos_embedding:MultimodalRotaryEmbedding.forward"
            "(self, position_ids, mrope_section, ...)",
            around(f"{__name__}.logic:multimodal_angles"),
        ),
        *(
            Target(
                f"{_CONTEXT}.apply_rotary_emb_{name}(self, {name}, {name}_emb, config, ...)",
                around(f"{__name__}.logic:rotate_by_position", f"{name}_emb"),
                since="0.13",
                shared=True,
            )
            for name in ("query", "key")
        ),
        *MICRO_BATCH,
    ],
    # MLA answers the flag with Triton kernels. Without it, MLA calls the functions above.
    options=[Accepts("apply_rope_fusion", stays_off_with="multi_latent_attention")],
    operators=["npu_rotary_mul", "npu_rotary_mul_backward"],
    when_off=[SpeedOnly("apply_rope_fusion", "it rotates in plain torch", only_if=WITHOUT_TE)],
)
