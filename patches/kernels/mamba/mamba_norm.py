"""The Mamba mixer's gated norm. Without mamba-ssm, Megatron derives its own from a mock."""

from __future__ import annotations

from typing import Any

from npu_adapter.mcore.compat import make_sharded_tensors
from npu_adapter.mcore.layers.parameter_marks import mark_sharded
from npu_adapter.ops.ssm.gated_norm import GatedRMSNorm

_AXES = {"weight": 0}


class ExtendedRMSNorm(GatedRMSNorm):
    tp_group: Any = None  # The mixer sets it since 0.19. Before, the global groups hold.

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        # The mixer says so only from 0.16. Without it, the gradient norm counts one rank's share.
        mark_sharded(self, _AXES)

    def sharded_state_dict(
        self, prefix: str = "", sharded_offsets: Any = (), metadata: Any = None
    ) -> dict[str, Any]:
        state = self.state_dict(keep_vars=True)
        return make_sharded_tensors(state, prefix, _AXES, sharded_offsets, metadata, self.tp_group)
