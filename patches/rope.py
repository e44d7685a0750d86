"""Megatron's fused rotary embedding needs TransformerEngine, so its default flags are refused.
Its own takes a dozen launches, computes cos and sin anew in every layer, and waits for the
device once for each packed sequence. Both become ``npu_rotary_mul``.

Retire it when Megatron lets a backend register its rotary embedding.
"""

import functools
from typing import Any

from npu_adapter.patch import Patch, Target, deferred


def _accept_fusion(original: Any) -> Any:
    @functools.wraps(original)
    def __post_init__(self: Any) -> None:
        asked, self.apply_rope_fusion = self.apply_rope_fusion, False
        try:
            original(self)
        finally:
            # MLA answers the flag with Triton kernels. Without it, MLA calls the function below.
            self.apply_rope_fusion = asked and not self.multi_latent_attention

    return __post_init__


PATCH = Patch(
    "rope",
    "Runs rotary embedding on npu_rotary_mul, and accepts apply_rope_fusion.",
    [
        Target(
            "megatron.core.transformer.transformer_config:TransformerConfig.__post_init__",
            _accept_fusion,
            parameters=["self"],
            shared=True,
        ),
        Target(
            "megatron.core.models.common.embeddings.rope_utils:apply_rotary_pos_emb",
            deferred("npu_adapter.layers.rope:wrap_apply"),
            parameters=["t", "freqs", "config", "cu_seqlens", "mscale", ...],
        ),
    ],
)
