"""The core attention of the TransformerEngine spec."""

from __future__ import annotations

from typing import Any

from megatron.core.transformer.dot_product_attention import DotProductAttention

from npu_adapter.mcore.attention import dot_product
from npu_adapter.mcore.te.base import with_replicas
from npu_adapter.mcore.te.extra_state import ExtraState
from npu_adapter.settings import disabled_operators


class TEDotProductAttention(ExtraState, DotProductAttention):
    """Megatron's own, to which the ``attention`` patch gives the kernel and the features.

    Without that patch it takes the same route by itself, in plain torch: Megatron's forward would
    let a padding mask replace causality.
    """

    # As on a GPU, no mask lifts causality.
    mask_type_decides = True

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        if "npu_fusion_attention" in disabled_operators:
            dot_product.init(DotProductAttention.__init__, self, *args, **kwargs)
        else:
            super().__init__(*args, **kwargs)

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        if "npu_fusion_attention" in disabled_operators:
            return dot_product.forward(DotProductAttention.forward, self, *args, **kwargs)
        return super().forward(*args, **kwargs)

    def sharded_state_dict(
        self, prefix: str = "", sharded_offsets: Any = (), metadata: dict[str, Any] | None = None
    ) -> Any:
        return super().sharded_state_dict(prefix, sharded_offsets, with_replicas(metadata))
