"""An all-to-all whose start and end are two nodes of the graph, so backward overlaps it too.

Autograd runs the latest of its ready nodes first. So what lies between the start and the end in
the forward pass lies between the end's backward, which starts the way back, and the start's.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from itertools import compress
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from npu_adapter.ops.derivatives import first_order_only

_NAME = "--moe-alltoall-overlap-comm"


def start(
    tensors: Sequence[Tensor], sent: list[int], received: list[int], group: dist.ProcessGroup
) -> Callable[[], tuple[Tensor, ...]]:
    """Send so many rows of each tensor to each rank. Call the result to wait for what arrives."""
    route = _Route(group, sent, received)
    link = _Start.apply(route, *tensors)
    return lambda: _End.apply(route, link)


@dataclass
class _Route:
    group: dist.ProcessGroup
    sent: list[int]
    received: list[int]
    have_gradients: Sequence[bool] = ()
    under_way: list[tuple[Any, Tensor]] = field(default_factory=list)

    def send(self, tensors: Sequence[Tensor], sent: list[int], received: list[int]) -> None:
        for tensor in tensors:
            arriving = tensor.new_empty(sum(received), *tensor.shape[1:])
            work = dist.all_to_all_single(
                arriving, tensor.contiguous(), received, sent, group=self.group, async_op=True
            )
            self.under_way.append((work, arriving))

    def wait(self) -> list[Tensor]:
        arrived, self.under_way = self.under_way, []
        for work, _ in arrived:
            work.wait()
        return [tensor for _, tensor in arrived]


class _Start(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, route: _Route, *tensors: Tensor) -> Tensor:
        ctx.route, route.have_gradients = route, ctx.needs_input_grad[1:]
        route.send([tensor.detach() for tensor in tensors], route.sent, route.received)
        return tensors[0].new_empty(0)

    @staticmethod
    def backward(ctx: Any, _: Tensor) -> tuple[Tensor | None, ...]:
        arrived = iter(ctx.route.wait())
        return None, *[next(arrived) if has else None for has in ctx.route.have_gradients]


class _End(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, route: _Route, link: Tensor) -> tuple[Tensor, ...]:
        ctx.route, arrived = route, route.wait()
        pairs = zip(arrived, route.have_gradients, strict=True)
        ctx.mark_non_differentiable(*[tensor for tensor, has in pairs if not has])
        return tuple(arrived)

    @staticmethod
    @first_order_only(_NAME)
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor | None, ...]:
        route = ctx.route
        route.send(list(compress(gradients, route.have_gradients)), route.received, route.sent)
        # Not None, with which the next node would run on the host's thread, out of order.
        return None, gradients[0].new_empty(0)
