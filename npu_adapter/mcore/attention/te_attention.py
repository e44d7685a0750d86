"""The core attention of the TransformerEngine spec."""

from __future__ import annotations

from megatron.core.transformer.dot_product_attention import DotProductAttention

from npu_adapter.mcore.layers.extra_state import ExtraState


class TEDotProductAttention(ExtraState, DotProductAttention):
    """Megatron's own, to which the ``attention`` patch gives the kernel and the features."""

    # As on a GPU, a causal layer ignores the mask that it is given.
    mask_type_decides = True
