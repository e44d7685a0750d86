"""Sparse attention's indexer rotates the last channels of a head, in interleaved pairs. DeepSeek's
rotates the first, in two halves, so its published weights pick other keys."""

from typing import Any

from npu_adapter.patching import Fix, Original, Overlay, Patch, Target, around, swapped

_DSA = "megatron.core.transformer.experimental_attention_variant.dsa"

PATCH = Patch(
    "dsa_indexer_rope",
    "Rotates the channels of sparse attention's indexer as DeepSeek-V3.2 does.",
    [
        Target(
            f"{_DSA}:DSAIndexer._apply_rope(self, x, rotary_pos_emb, mscale)",
            around(f"{__name__}:rotate_first_channels"),
        )
    ],
    since="0.16",
    until="0.18",
    fix=Fix(
        ["#3026"], "The indexer's RoPE takes the last channels of a head, and interleaves them."
    ),
)


def rotate_first_channels(original: Original, self: Any, x: Any, *args: Any, **kwargs: Any) -> Any:
    import torch

    size = self.qk_pos_emb_head_dim
    last = torch.cat([x[..., size:], x[..., :size]], -1)
    # To these releases' RoPE, MLA means interleaved pairs.
    with swapped(self, config=Overlay(self.config, multi_latent_attention=False)):
        rotated = original(self, last, *args, **kwargs)
    return torch.cat([rotated[..., -size:], rotated[..., :-size]], -1)
