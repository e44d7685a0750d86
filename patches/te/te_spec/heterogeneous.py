"""The linear that replaces a whole attention or MLP in the heterogeneous spec."""

from __future__ import annotations

from typing import Any

from torch import Tensor

from npu_adapter.mcore.te.linear import TELayerNormColumnParallelLinear
from npu_adapter.patching.in_call import signature_of


class TELayerNormColumnParallelLinearGathered(TELayerNormColumnParallelLinear):
    """A square linear after a norm. Its output is laid out as its input is."""

    def __init__(
        self,
        config: Any,
        tp_comm_buffer_name: str,
        *unused: Any,
        pg_collection: Any = None,
        **also_unused: Any,
    ) -> None:
        super().__init__(
            config.hidden_size,
            config.hidden_size,
            config=config,
            init_method=config.init_method,
            bias=config.add_bias_linear,
            tp_comm_buffer_name=tp_comm_buffer_name,
            tp_group=getattr(pg_collection, "tp", None),
        )

    def forward(self, x: Tensor, **unused: Any) -> tuple[Tensor, None]:
        # Importing it applies the patch that names this class.
        from megatron.core.transformer.heterogeneous import linear_replacements

        gather = linear_replacements._gather_from_tensor_parallel_region
        group = [self.tp_group] if "tp_group" in signature_of(gather).parameters else []
        return gather(super().forward(x)[0], self.config, *group), None
