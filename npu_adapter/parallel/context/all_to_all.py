"""One all-to-all for several tensors, trading a split of the sequence for a split of the heads.

Tensors are ``[sequence, ..., heads, dim]``, and may differ in every size.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from npu_adapter.errors import AdapterError
from npu_adapter.parallel.context.order import Order


class AllToAll:
    """An all-to-all under way. Its results can be reached only through `wait`."""

    def __init__(
        self,
        tensors: Sequence[Tensor],
        orders: Sequence[Order | None],
        group: dist.ProcessGroup,
        split_heads: bool,
    ) -> None:
        self.orders, self.group, self.split_heads = orders, group, split_heads
        self._tensors = tuple(tensors)
        with torch.no_grad():
            parts = list(map(self._by_receiver, tensors, orders))
            self._shapes = [part.shape for part in parts]
            self._dtypes = [part.dtype for part in parts]
            # Autocast leaves a query in fp32 after a norm, beside a value in bf16.
            same = len(set(self._dtypes)) == 1
            widest = max(self._dtypes, key=lambda dtype: dtype.itemsize)
            dtype = widest if same else torch.promote_types(widest, torch.float32)
            width = sum(math.prod(shape[1:]) for shape in self._shapes)
            self._sent = tensors[0].new_empty((group.size(), width), dtype=dtype)
            for slot, part in zip(self._slots(self._sent), parts, strict=True):
                slot.copy_(part)
            self._received = torch.empty_like(self._sent)
            self._work: dist.Work | None = dist.all_to_all_single(
                self._received, self._sent, group=group, async_op=True
            )

    def wait(self) -> tuple[Tensor, ...]:
        """Return the exchanged tensors. Their gradients travel back in one all-to-all as well."""
        if self._work is None:
            raise AdapterError("this attention call has been finished already. Start another.")
        return _Arrival.apply(self, *self._tensors)

    def _read(self) -> tuple[Tensor, ...]:
        assert self._work is not None
        self._work.wait()
        joined = map(self._joined, self._slots(self._received), self.orders)
        # Each buffer is as large as the tensors, and attention is about to need the room.
        self._work = None
        del self._sent, self._received
        return tuple(tensor.to(dtype) for tensor, dtype in zip(joined, self._dtypes, strict=True))

    def _slots(self, buffer: Tensor) -> list[Tensor]:
        slots = buffer.split([math.prod(shape[1:]) for shape in self._shapes], dim=1)
        return [slot.view(shape) for slot, shape in zip(slots, self._shapes, strict=True)]

    def _by_receiver(self, tensor: Tensor, order: Order | None) -> Tensor:
        if self.split_heads:
            return tensor.unflatten(-2, (self.group.size(), -1)).movedim(-3, 0)
        if order is not None:
            tensor = tensor.index_select(0, order.positions)
        return tensor.unflatten(0, (self.group.size(), -1))

    def _joined(self, by_sender: Tensor, order: Order | None) -> Tensor:
        # Always a copy: a view would keep the whole buffer alive, and forbid in-place use.
        if not self.split_heads:
            return torch.cat(by_sender.unbind(), dim=-2)
        tensor = torch.cat(by_sender.unbind())
        return tensor if order is None else tensor.index_select(0, order.sources)


class _Arrival(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, exchange: AllToAll, *_: Tensor) -> tuple[Tensor, ...]:
        ctx.way_back = exchange.orders, exchange.group, not exchange.split_heads
        return exchange._read()

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        return None, *AllToAll(grads, *ctx.way_back).wait()
