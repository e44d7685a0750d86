"""The linear that replaces a whole attention or MLP in the heterogeneous spec."""

from __future__ import annotations

from typing import Any

from torch import Tensor

from npu_adapter.mcore.compat import gather_replaced_linear
from npu_adapter.mcore.te.linear import TELayerNormColumnParallelLinear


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
        return gather_replaced_linear(super().forward(x)[0], self.config, self.tp_group), None
