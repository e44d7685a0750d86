"""Joins attention over two blocks of keys, on ``npu_ring_attention_update``."""

from __future__ import annotations

from collections.abc import Hashable, Iterator, Sequence
from itertools import accumulate
from typing import Any, NamedTuple

import torch
import torch_npu
from torch import Tensor

from npu_adapter.ops import guard
from npu_adapter.ops.attention.kernel import Call, fold
from npu_adapter.ops.device_cache import device_cache
from npu_adapter.ops.guard import samples
from npu_adapter.ops.guard.limits import Comparison, tolerance
from npu_adapter.ops.recent import launch

_PACKED_STEP = 64  # Of the head size, on A2 and A3.


class Partial(NamedTuple):
    """Attention over some of the keys. The softmax's statistics are as `call`'s kernel has them."""

    output: Tensor
    highest: Tensor
    total: Tensor
    call: Call

    def lse(self) -> Tensor:
        return self.call.lse(self.highest, self.total, self.output)

    def holding(self, output: Tensor, lse: Tensor) -> Partial:
        """Another result for the same queries."""
        return Partial(output, *self.call.statistics(lse), self.call)


def merge(before: Partial, block: Partial) -> Partial:
    """Both are for the same queries. The result has the dtype of `before`."""
    args = *before[:3], block.output.to(before.output.dtype), *block[1:]
    # A block that ran in plain torch has no arguments for a kernel, and has said why.
    output, highest, total = launch(_update, None, *args) if block.call.arguments else _plain(*args)
    return Partial(output, highest, total, block.call)


def _kernel(*args: Any) -> tuple[Tensor, ...]:
    tensors, call, shape = [tensor.contiguous() for tensor in args[:6]], args[6], args[0].shape
    keywords: dict[str, Any] = {}
    is_by_head = call.options.packing and shape[-1] % _PACKED_STEP
    if is_by_head:
        # Each head of each token becomes a token of the layout that takes any head size.
        there, back = call._order(args[0])
        tensors = [
            x.view(-1, 8).index_select(0, there)[None, None] if i % 3 else x.view(-1, 1, shape[-1])
            for i, x in enumerate(tensors)
        ]
    elif call.options.packing:
        bounds = _bounds(tuple(queries for queries, _ in call.segments), args[0].device)
        keywords = {"actual_seq_qlen": bounds, "input_layout": "TND"}
    tensors[0], tensors[3] = fold(tensors[0]), fold(tensors[3])
    output, *statistics = torch_npu.npu_ring_attention_update(*tensors, **keywords)
    if is_by_head:
        statistics = [x[0, 0].index_select(0, back).view_as(args[1]) for x in statistics]
    return output.view(shape), *statistics


@device_cache(maxsize=16)
def _bounds(lengths: tuple[int, ...], device: torch.device) -> Tensor:
    with torch.inference_mode(False):
        return torch.tensor([0, *accumulate(lengths)], device="cpu").to(device)


def _plain(*args: Any) -> tuple[Tensor, ...]:
    (before, *first), (block, *second), call = args[:3], args[3:6], args[6]
    highest = torch.maximum(first[0], second[0])
    sums = [total * (own - highest).exp() for own, total in (first, second)]
    total = sums[0] + sums[1]
    share = call.by_query((sums[1] / total)[..., 0], before)
    output = torch.lerp(before.to(share.dtype), block.to(share.dtype), share[..., None])
    return output.to(before.dtype), highest, total


def _compare(result: Sequence[Tensor], *args: Any) -> Iterator[Comparison]:
    def sampled(output: Tensor, *statistics: Tensor) -> list[Tensor]:
        by_query = (args[6].by_query(x[..., 0], output)[..., None] for x in statistics)
        return [samples.take(x, 0) for x in (output, *by_query)]

    output, highest, total = sampled(*result)
    sides = sampled(*args[:3]), sampled(*args[3:6])
    wanted = torch.maximum(sides[0][1], sides[1][1])
    sums = [own_total * (own - wanted).exp() for _, own, own_total in sides]
    terms = [side[0] * own / (sums[0] + sums[1]) for side, own in zip(sides, sums, strict=True)]
    slack = (terms[0].abs() + terms[1].abs()) * tolerance(output.dtype)
    yield Comparison("the output", output, terms[0] + terms[1], slack)
    yield Comparison("the largest scores", highest, wanted, may_be_zero=True)
    yield Comparison("the softmax's sums", total, sums[0] + sums[1])


def _kind(output: Tensor, *others: Any) -> Hashable:
    sizes = guard.rounded(len(output)), guard.rounded(output.shape[1]), output.shape[-2:]
    return output.dtype, sizes, output.dim(), len(others[-1].segments) > 1


_update = guard.Guarded("npu_ring_attention_update", "attention", _kernel, _plain, _kind, _compare)
