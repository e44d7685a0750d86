"""The free-standing norms of the TransformerEngine spec."""

from __future__ import annotations

from typing import Any

from torch import nn

from npu_adapter.layers.extra_state import with_extra_state
from npu_adapter.layers.norm import build_norm


class _Factory(type):
    def __call__(
        cls, config: Any, hidden_size: int, eps: float = 1e-5, has_residual: bool = False
    ) -> nn.Module:
        # has_residual permits a fusion; a norm that returns one tensor is always right.
        device = "cpu" if config.use_cpu_initialization else "npu"
        norm = build_norm(config, hidden_size, eps, device=device, dtype=config.params_dtype)
        return with_extra_state(norm)


def wrap(original: type) -> type:
    """Like Megatron's ``TENorm``, the class is only called, and has no instances."""
    return _Factory(original.__name__, (original,), {"__module__": original.__module__})
