"""Grouped experts' weight gradients that are computed after those of all their inputs.

Autograd runs the latest of its ready nodes first. The node that computes these is made ahead of
the matmuls, just after the tokens have set off, so it runs while their gradients travel back. It
is an ordinary node: hooks and ``autograd.grad`` get each gradient once, however many calls it has.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from npu_adapter.mcore.main_grad import placeholders
from npu_adapter.ops.derivatives import first_order_only

Counts = tuple[int, ...]
#: Takes the rows of each expert, the input and the result's gradient.
Product = Callable[[Counts, Tensor, Tensor], Any]


class Late(NamedTuple):
    """For the weights of one grouped linear.

    Attributes:
        link: Leads to their node.
        calls: What backward has reached so far, by the call. A second backward overwrites it.
    """

    link: Tensor
    calls: dict[object, _Call]

    def attach(self, y: Tensor, x: Tensor, counts: Counts, how: Product, adds: bool) -> Tensor:
        """Return `y`, a product of `x` and the detached weights.

        `how` adds their gradients to ``main_grad`` if it `adds`, and otherwise returns them.
        """
        return _Note.apply(y, x, self.link, self.calls, (counts, how, adds))


class _Call(NamedTuple):
    x: Tensor
    gradient: Tensor
    counts: Counts
    how: Product
    adds: bool


#: By the ids of a linear's weights, between `begin` and `end`. A hook may replace any of them.
planned: dict[tuple[int, ...], Late] = {}


def begin(experts: nn.Module) -> None:
    if not torch.is_grad_enabled() or torch.is_autocast_enabled("npu"):
        return
    for weights in _of_each_linear(experts):
        if all(weight.requires_grad for weight in weights):
            calls: dict[object, _Call] = {}
            planned[tuple(map(id, weights))] = Late(_Deliver.apply(calls, *weights), calls)


def end() -> None:
    planned.clear()


def _of_each_linear(experts: Any) -> list[list[Tensor]]:
    if hasattr(experts, "weight1"):  # The local spec's, up to 0.16.
        return [[experts.weight1], [experts.weight2]]
    return [
        [getattr(linear, f"weight{expert}") for expert in range(linear.num_gemms)]
        for linear in experts.children()
        if hasattr(linear, "num_gemms")
    ]


class _Note(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, y: Tensor, x: Tensor, link: Tensor, calls: Any, rest: Any) -> Tensor:
        ctx.calls, ctx.rest, ctx.key = calls, rest, object()
        ctx.save_for_backward(x)
        return y.detach()  # Or the result would be a view that nobody may change.

    @staticmethod
    @first_order_only("--moe-alltoall-overlap-comm")
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        gradient = gradient.contiguous()
        ctx.calls[ctx.key] = _Call(ctx.saved_tensors[0].detach(), gradient, *ctx.rest)
        return gradient, None, gradient.new_empty(0), None, None


class _Deliver(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, calls: dict[object, _Call], *weights: Tensor) -> Tensor:
        ctx.calls, ctx.weights = calls, weights
        return weights[0].new_empty(0)

    @staticmethod
    def backward(ctx: Any, _: Tensor) -> tuple[Tensor | None, ...]:
        calls = list(ctx.calls.values())
        ctx.calls.clear()
        if not calls[0].adds:
            return None, *calls[0].how(*_as_one(calls))
        for call in calls:
            call.how(call.counts, call.x, call.gradient)
        return None, *placeholders(ctx.weights)


def _as_one(calls: Sequence[_Call]) -> tuple[Counts, Tensor, Tensor]:
    """Each expert's rows side by side, so that its gradient is rounded once."""

    def joined(tensors: list[Tensor]) -> Tensor:
        parts = [t.split(list(call.counts)) for t, call in zip(tensors, calls, strict=True)]
        rows = [part for of_an_expert in zip(*parts, strict=True) for part in of_an_expert]
        return torch.cat(rows) if len(calls) > 1 else tensors[0]

    counts = tuple(map(sum, zip(*[call.counts for call in calls], strict=True)))
    return counts, joined([call.x for call in calls]), joined([call.gradient for call in calls])
