"""The number of rows that replayed routes make."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from torch import Tensor


def preprocess(original: Callable[..., Tensor], self: Any, routing_map: Tensor) -> Tensor:
    if not self.config.moe_enable_routing_replay or self.drop_and_pad:
        return original(self, routing_map)
    # The count is on the device, and the permutation needs it on the host.
    self._maybe_update_cuda_sync_point("before_permutation_1")
    tokens_per_expert = original(self, routing_map)
    self.num_out_tokens = count_rows(routing_map)
    return tokens_per_expert


def count_rows(routing_map: Tensor) -> Tensor:
    return routing_map.sum()
