"""Ring attention: queries stay, while keys and values visit every rank.

The ranks hold the sequence in Megatron's order. Each hop is started before the step that it
overlaps, and read only after its wait.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from npu_adapter.ops.attention import Options, Packing, block_backward, end_to_end, partial_forward
from npu_adapter.ops.attention.merge import Partial, merge
from npu_adapter.ops.derivatives import first_order_only
from npu_adapter.parallel.context.ring_calls import Call, calls_of_step

# A log-sum-exp of minus this weighs nothing, and one of plus this zeroes every probability.
# Infinities would give NaN where two meet.
_HUGE = 1e30


def ring_attention(
    query: Tensor, key: Tensor, value: Tensor, options: Options, group: dist.ProcessGroup
) -> Tensor:
    """Take and return this rank's tokens. `options` describe whole sequences, but a mask has only
    this rank's rows."""
    if options.documents and not options.packing:
        length, batch = len(query) * group.size(), query.shape[1]
        ends = tuple(range(length, length * batch + 1, length))
        documents = options.documents * (batch // len(options.documents))
        packed = replace(options, documents=documents, packing=Packing(ends, ends))
        return end_to_end(lambda q, k, v: ring_attention(q, k, v, packed, group), query, key, value)
    ring = _Ring(group, options, len(query), key.shape, value.shape)
    keys_and_values = torch.cat([key.flatten(), value.flatten()])
    return _RingAttention.apply(query.contiguous(), keys_and_values, options.sink, ring)


@dataclass(frozen=True)
class _Ring:
    group: dist.ProcessGroup
    options: Options
    queries: int
    key_shape: torch.Size
    value_shape: torch.Size

    @property
    def merges_once(self) -> bool:
        """Only under a window does a step hold a query in more than one call."""
        return self.group.size() == 2 and self.options.band in ((None, None), (None, 0))

    def split(self, flat: Tensor) -> tuple[Tensor, Tensor]:
        keys = self.key_shape.numel()
        return flat[:keys].view(self.key_shape), flat[keys:].view(self.value_shape)

    def hop(self, tensor: Tensor) -> Callable[[], Tensor]:
        """Send to the next rank. The result waits for what the previous one has sent."""
        members, rank = dist.get_process_group_ranks(self.group), self.group.rank()
        received = torch.empty_like(tensor)
        transfers = [
            dist.P2POp(dist.isend, tensor, members[(rank + 1) % len(members)], self.group),
            dist.P2POp(dist.irecv, received, members[rank - 1], self.group),
        ]
        works = dist.batch_isend_irecv(transfers)

        def wait() -> Tensor:
            for work in works:
                work.wait()
            return transfers[1].tensor

        return wait

    def steps(self, held: Tensor) -> Iterator[tuple[Tensor, Tensor, list[Call]]]:
        """Yield each rank's keys and values, this rank's first, with the calls to make on them."""
        ranks, rank = self.group.size(), self.group.rank()
        sizes = self.queries, self.key_shape[0]
        for step in range(ranks):
            arrival = self.hop(held) if step + 1 < ranks else None
            source = (rank - step) % ranks
            calls = calls_of_step(rank, source, ranks, self.options, sizes, held.device)
            yield *self.split(held), calls
            if arrival:
                held = arrival()


class _RingAttention(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, query: Tensor, own: Tensor, sink: Tensor | None, ring: _Ring) -> Tensor:
        merged = _Merged(query, ring.value_shape[-1], sink, ring.merges_once and sink is None)
        ctx.ring, ctx.replays = ring, []
        for key, value, calls in ring.steps(own):
            for call in calls:
                operands = call.queries.take(query), call.keys.take(key), call.keys.take(value)
                block, replay = partial_forward(*operands, call.options)
                ctx.replays.append(replay)
                merged.add(call, block)
        output, lse = merged.whole()
        output = output.to(query.dtype)
        ctx.save_for_backward(query, own, sink, output, lse)
        return output

    @staticmethod
    @first_order_only("Ring attention")
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        query, own, sink, output, lse = ctx.saved_tensors
        ring, replays = ctx.ring, iter(ctx.replays)
        query_grad = torch.zeros_like(query, dtype=lse.dtype)
        arrival = None
        for step, (key, value, calls) in enumerate(ring.steps(own)):
            share = torch.zeros_like(own, dtype=lse.dtype)
            for call in calls:
                rows = call.queries
                grads = block_backward(
                    rows.take(grad),
                    rows.take(query),
                    call.keys.take(key),
                    call.keys.take(value),
                    rows.take(output),
                    call.fill_idle(rows.take(lse), _HUGE),
                    call.options,
                    next(replays),
                )
                rows.add(query_grad, grads[0])
                for total, part in zip(ring.split(share), grads[1:], strict=True):
                    call.keys.add(total, part)
            # The own share stays at home. The others' follow their keys, one step behind.
            if step == 0:
                own_grad = share
            else:
                arrival = ring.hop(share.add_(arrival()) if arrival else share)
        if arrival:
            own_grad += arrival()
        sink_grad = None if sink is None else _sink_gradient(sink, grad, output, lse)
        return query_grad.to(query.dtype), own_grad.to(own.dtype), sink_grad, None


class _Merged:
    """Attention over the blocks so far.

    While one call after the other has the same queries, their part stays as the kernel has it, and
    under causality the queries change once in a ring.

    The kernel takes and returns one dtype, and works in fp32. If no query is merged twice, it gets
    the blocks as they are. Otherwise they are cast to fp32, or every step would add a rounding.
    """

    def __init__(self, query: Tensor, width: int, sink: Tensor | None, merges_once: bool) -> None:
        self._query, self._width, self._sink = query, width, sink
        self._wide = torch.promote_types(query.dtype, torch.float32)
        self._dtype = query.dtype if merges_once else self._wide
        self._all: tuple[Tensor, Tensor] | None = None
        self._open: tuple[Call, Partial] | None = None

    def add(self, call: Call, block: Partial) -> None:
        if call.idle is not None:
            output = block.output.masked_fill(call.idle[..., None], 0)
            highest = block.highest.masked_fill(call.idle.permute(1, 2, 0)[..., None], -_HUGE)
            block = block._replace(output=output, highest=highest)
        if self._open and self._open[0].has_the_queries_of(call):
            block = merge(self._open[1], block)
        elif self._open or self._sink is not None:
            block = merge(block.holding(*map(call.queries.take, self.whole())), block)
        self._open = call, block._replace(output=block.output.to(self._dtype))

    def whole(self) -> tuple[Tensor, Tensor]:
        """The output and the log-sum-exp of every query."""
        (call, part), self._open = self._open or (None, None), None
        if part and len(part.output) == len(self._query):
            self._all = part.output, part.lse()
            return self._all
        output, lse = self._all = self._all or self._without_keys()
        if call and part:
            call.queries.put(output, part.output)
            call.queries.put(lse, part.lse())
        return output, lse

    def _without_keys(self) -> tuple[Tensor, Tensor]:
        query = self._query
        lse = query.new_full(query.shape[:-1], -_HUGE, dtype=self._wide)
        if self._sink is not None:
            lse.copy_(self._sink)  # A key that every query sees, and whose value is zero.
        return lse.new_zeros((*lse.shape, self._width), dtype=self._dtype), lse


def _sink_gradient(sink: Tensor, grad: Tensor, output: Tensor, lse: Tensor) -> Tensor:
    delta = (grad.to(lse.dtype) * output).sum(-1)
    return -((sink - lse).exp() * delta).flatten(0, -2).sum(0).to(sink.dtype)
