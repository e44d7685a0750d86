"""For autograd functions whose backward cannot be differentiated in turn."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from itertools import compress
from typing import Any

import torch

from npu_adapter.errors import UnsupportedError


def first_order_only(
    name: str, other_way: str = "turn that feature off"
) -> Callable[[Callable[..., Any]], Callable[..., Any]]:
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
                    f"create_graph=True, or {other_way}."
                )
            return backward(*args)

        return checked

    return decorate


def differentiable_gradients(
    plain: Callable[..., torch.Tensor], inputs: Sequence[Any], grad: torch.Tensor
) -> tuple[torch.Tensor | None, ...]:
    """A kernel's backward under ``create_graph=True``, from its `plain` torch form."""
    # Aliases, or a path from one input through another would be counted twice.
    aliases = [None if x is None else x.view_as(x) for x in inputs]
    needed = [x is not None and x.requires_grad for x in aliases]
    wanted: list[Any] = list(compress(aliases, needed))
    found = iter(torch.autograd.grad(plain(*aliases), wanted, grad, create_graph=True))
    return tuple(next(found) if is_needed else None for is_needed in needed)
