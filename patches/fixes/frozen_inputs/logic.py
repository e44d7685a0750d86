"""Megatron's recomputation has a backward pass only if one of its inputs needs a gradient."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch

from npu_adapter.patching.in_call import bind


def forward(original: Callable[..., Any], self: Any, *args: Any, **kwargs: Any) -> Any:
    if not (self.config.recompute_granularity and self.training and torch.is_grad_enabled()):
        return original(self, *args, **kwargs)
    call = bind(original, (self, *args), kwargs)
    given = call.arguments["hidden_states"]
    is_frozen = isinstance(given, torch.Tensor) and not given.requires_grad
    if is_frozen and any(parameter.requires_grad for parameter in self.parameters()):
        call.arguments["hidden_states"] = given.detach().requires_grad_()
    return original(*call.args, **call.kwargs)
