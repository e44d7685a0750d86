"""The core attention of the TransformerEngine spec."""

from __future__ import annotations

from typing import Any

from megatron.core.transformer.dot_product_attention import DotProductAttention

from npu_adapter.mcore.te.base import with_replicas
from npu_adapter.mcore.te.extra_state import ExtraState


class TEDotProductAttention(ExtraState, DotProductAttention):
    """Megatron's own, to which the ``attention`` patch gives the kernel and the features."""

    # As on a GPU, no mask lifts causality.
    mask_type_decides = True

    def sharded_state_dict(
        self, prefix: str = "", sharded_offsets: Any = (), metadata: dict[str, Any] | None = None
    ) -> Any:
        return super().sharded_state_dict(prefix, sharded_offsets, with_replicas(metadata))
