"""The two orders of parameters, and where each puts them in the distributed optimizer's buffers."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from typing import Any, NamedTuple

from torch import Tensor

from npu_adapter.log import warn_on_rank_zero

_ALIGNMENT = 64
_SAMPLE = 32
_SEARCHES = 2


class Layout(NamedTuple):
    #: Each parameter's bucket, and its offset there.
    places: dict[Tensor, tuple[int, int]]
    #: The buckets' sizes, without the padding at their ends.
    sizes: list[int]

    def offsets(self) -> dict[Tensor, int]:
        """Each parameter's offset once the buckets are joined."""
        starts = [0, *itertools.accumulate(self.sizes)]
        return {param: starts[bucket] + offset for param, (bucket, offset) in self.places.items()}


def grouped_index(param: Tensor) -> int | None:
    """The parameter's place in a grouped linear with biases, if it belongs to one."""
    return getattr(param, "grouped_index", None)


def earlier_order(params: Sequence[Tensor]) -> list[int] | None:
    """The indices of `params` in the earlier order, or None if that is the same."""
    keys, module, previous = [], 0, None
    for param in params:
        index = grouped_index(param)
        module += index is None or previous is None or index <= previous
        keys.append((module, param.dim() == 1))
        previous = index
    order = sorted(range(len(params)), key=keys.__getitem__)
    return None if order == sorted(order) else order


def live_layout(buffer: Any) -> Layout:
    places = {
        param: (bucket, start - buffer.bucket_indices[bucket][0])
        for param, (start, _, bucket) in buffer.param_index_map.items()
    }
    return Layout(places, [bucket.numel_unpadded for bucket in buffer.buckets])


def is_in_another_order(masters: Tensor, buffer: Any) -> bool:
    """Whether flat master weights hold one of the model's matrices, but not in its place.

    If the model's weights are not those of the same checkpoint, they hold none, and tell nothing.
    """
    absent = []
    for param, start in live_layout(buffer).offsets().items():
        sample = param.detach().flatten()[:_SAMPLE].cpu()
        is_telling = param.dim() > 1 and len(sample.unique()) > _SAMPLE // 2
        if is_telling and not masters[start : start + len(sample)].to(sample).equal(sample):
            absent.append(sample)
    for sample in absent[:_SEARCHES]:
        starts = (masters.to(sample) == sample[0]).nonzero().flatten()
        for index, value in enumerate(sample):
            starts = starts[starts + index < len(masters)]
            starts = starts[masters[starts + index].to(sample) == value]
        if len(starts):
            return True
    return False


def earlier_layout(optimizer: Any, buffer: Any) -> Layout | None:
    """How Megatron fills this buffer in the earlier order, or None if that is the same.

    Only a candidate: the caller checks it against the checkpoint.
    """
    params = list(buffer.param_index_map)[::-1]
    if (order := earlier_order(params)) is None:
        return None
    limit = next(
        chunk.bucket_size
        for chunk in optimizer.model_chunks
        if any(buffer is own for own in (*chunk.buffers, *chunk.expert_parallel_buffers))
    )
    places: dict[Tensor, tuple[int, int]] = {}
    sizes = [0]
    for param in (params[index] for index in reversed(order)):
        stands_alone = getattr(param, "shared_embedding", False)
        sizes[-1] += -sizes[-1] % _ALIGNMENT
        if stands_alone and sizes[-1]:
            sizes.append(0)
        places[param] = len(sizes) - 1, sizes[-1]
        sizes[-1] += param.numel()
        if stands_alone or (limit is not None and sizes[-1] >= limit):
            sizes.append(0)
    return Layout(places, [size for size in sizes if size])


def announce() -> None:
    warn_on_rank_zero(
        "this checkpoint has the grouped experts' weights before their biases, as earlier "
        "versions saved them. Its optimizer state is reordered, and the resume is exact."
    )
