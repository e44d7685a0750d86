"""Two things that TransformerEngine's linears can do, and Megatron's cannot."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from torch import Tensor

from npu_adapter.patching.in_call import bind


def with_frozen_weight(original: Callable[..., Tensor], *args: Any, **kwargs: Any) -> Tensor:
    call = bind(original, args, kwargs)
    given = call.arguments
    if given["grad_output_buffer"] is None:
        given["wgrad_deferral_limit"] = None  # Only the output layer defers, but all are told.
    bias = given["bias"]
    if bias is None or not bias.requires_grad:
        return original(*call.args, **call.kwargs)
    given["bias"] = None
    return original(*call.args, **call.kwargs) + bias


def not_a_view(original: Callable[..., Tensor], *args: Any, **kwargs: Any) -> Tensor:
    """Autograd forbids changing a function's result in place if it is the function's input."""
    return original(*args, **kwargs).detach()
