"""For autograd functions whose backward cannot be differentiated in turn."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import torch

from npu_adapter.errors import UnsupportedError


def first_order_only(name: str) -> Callable[[Callable[..., Any]], Callable[..., Any]]:
    """Decorates a ``backward``, so that it refuses ``create_graph=True``.

    torch's ``once_differentiable`` is not enough: ``autograd.grad`` prunes the node that would
    raise, and returns a second derivative that lacks a term.
    """

    def decorate(backward: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(backward)
        def checked(*args: Any) -> Any:
            if torch.is_grad_enabled():
                raise UnsupportedError(
                    f"{name} has no second derivative on an NPU. Call backward without "
                    "create_graph=True, or turn that feature off."
                )
            return backward(*args)

        return checked

    return decorate
