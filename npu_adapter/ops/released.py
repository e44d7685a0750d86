"""A result that gives up its memory after use, and is computed again when backward needs it."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from npu_adapter.ops.derivatives import first_order_only
from npu_adapter.torch_compat import parameters_replaced, view_base


def can_release(x: Tensor) -> bool:
    """Backward runs outside autocast, and would compute other values."""
    return torch.is_grad_enabled() and not torch.is_autocast_enabled(x.device.type)


def recomputable(
    function: Callable[..., Tensor], inputs: Sequence[Any], module: nn.Module | None = None
) -> Tensor:
    """Return ``function(*inputs)``, and keep only the inputs for backward.

    The function draws no random numbers, and reads no other trainable tensor than `module`'s.
    """
    if module is None:
        return _Recomputable.apply(function, *inputs)
    parameters, count = dict(module.named_parameters()), len(inputs)

    def with_parameters(*tensors: Any) -> Tensor:
        # Backward differentiates by aliases, or each hook of a parameter would run twice.
        with parameters_replaced(module, dict(zip(parameters, tensors[count:], strict=True))):
            return function(*tensors[:count])

    return _Recomputable.apply(with_parameters, *inputs, *parameters.values())


def release(value: Tensor, until: Tensor) -> None:
    """Free a result of `recomputable` until backward reaches `until`, which follows its uses."""
    ctx: Any = value.grad_fn
    if ctx is None or not ctx.owns_memory or not until.requires_grad:
        return
    # Unlike `value`, this neither holds the node nor counts the refill as a change.
    ctx.emptied = value.data
    ctx.size = value.untyped_storage().nbytes()
    value.untyped_storage().resize_(0)
    # A view that is changed in place loses its hooks, but its base does not.
    for tensor in (until, view_base(until)):
        if tensor is not None and tensor.requires_grad:
            tensor.register_hook(lambda _: _recompute(ctx))


def _recompute(ctx: Any) -> None:
    if ctx.graph is not None:
        return
    inputs = [
        x if x is None else x.detach().requires_grad_(needed)
        for x, needed in zip(ctx.saved_tensors, ctx.needs_input_grad[1:], strict=True)
    ]
    with torch.enable_grad():
        value = ctx.function(*inputs)
    ctx.graph = value, inputs
    if ctx.emptied is not None:
        ctx.emptied.untyped_storage().resize_(ctx.size)
        ctx.emptied.copy_(value.detach())
        ctx.emptied = None


class _Recomputable(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, function: Callable[..., Tensor], *inputs: Any) -> Tensor:
        ctx.function, ctx.graph, ctx.emptied = function, None, None
        ctx.save_for_backward(*inputs)
        value = function(*inputs)
        given = {x.untyped_storage().data_ptr() for x in inputs if x is not None}
        ctx.owns_memory = value.untyped_storage().data_ptr() not in given
        return value.detach()

    @staticmethod
    @first_order_only("Recomputing a norm or an activation")
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        _recompute(ctx)
        (value, inputs), ctx.graph = ctx.graph, None
        needed = ctx.needs_input_grad[1:]
        wanted = [x for x, need in zip(inputs, needed, strict=True) if need]
        found = iter(torch.autograd.grad(value, wanted, gradient, allow_unused=True))
        return None, *(next(found) if need else None for need in needed)


def refill(emptied: Tensor, source: Tensor) -> None:
    """Give a freed storage the bytes of another."""
    storage = source.untyped_storage()
    emptied.untyped_storage().resize_(storage.nbytes())
    emptied.untyped_storage().copy_(storage)
