"""Reads optimizer state that stock Megatron, or an earlier version, put in another place."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor

from npu_adapter.mcore.layers.parameter_marks import STAGES_WITH_A_COPY
from npu_adapter.patching import swapped

Rows = Sequence[Sequence[Any]]


def with_table_in_its_group(saved: Rows, live: Rows, matched: Sequence[int]) -> Rows:
    """Move the item of multi-token prediction's embedding out of the other matrices' group.

    Args:
        saved: For each saved group, an item for each parameter.
        live: For each live group, the model's parameters.
        matched: For each live group, the index of its saved one.
    """
    surplus = [len(saved[j]) - len(row) for row, j in zip(live, matched, strict=True)]
    if sorted(filter(None, surplus)) != [-1, 1]:
        return saved
    source, target = surplus.index(1), surplus.index(-1)
    places = {id(param): place for place, param in enumerate(live[target])}
    for stage in STAGES_WITH_A_COPY:
        if (place := places.get(id(stage.embedding.word_embeddings.weight))) is not None:
            # It is the first parameter of its stage, but virtual stages may come before that.
            own = {id(param) for param in stage.parameters()}
            first = [*(id(param) in own for param in live[source]), True].index(True)
            rows = [list(row) for row in saved]
            rows[matched[target]].insert(place, rows[matched[source]].pop(first))
            return rows
    return saved


@contextmanager
def shards_to_their_owners(optimizer: Any) -> Iterator[None]:
    """Around a distributed optimizer's load, once the model has its weights.

    In a group of fp32 and 16-bit parameters, Megatron up to 0.19 saves each shard under another's
    name if their sizes agree. An fp32 parameter is its own master, so its value shows where it is.
    """
    if not (owners := _owners(optimizer)):
        yield
        return
    put, saved = optimizer._set_main_param_and_optimizer_states, {}

    def collect(param: Tensor, tensors: dict[str, Any]) -> None:
        if param in owners:
            saved[param] = tensors
        else:
            put(param, tensors)

    def holds(name: Tensor, param: Tensor) -> bool:
        span = optimizer._get_model_param_range_map(param)["param"]
        weights = param.detach().view(-1)[span.start : span.end].cpu()
        master = saved.get(name, {}).get("param")
        return isinstance(master, Tensor) and torch.equal(master.detach().cpu().float(), weights)

    with swapped(optimizer, _set_main_param_and_optimizer_states=collect):
        yield
    telling = [(name, param) for name, param in owners.items() if param.dtype == torch.float32]
    is_mixed_up = all(holds(name, param) for name, param in telling) and not all(
        holds(param, param) for _, param in telling
    )
    for name, tensors in saved.items():
        put(owners[name] if is_mixed_up else name, tensors)


def _owners(optimizer: Any) -> dict[Tensor, Tensor]:
    """For each parameter, the one whose shard lies at its place in the order of the buffers."""
    places, in_buffer_order = optimizer.model_param_group_index_map, defaultdict(list)
    for param, (group, _) in places.items():
        in_buffer_order[group].append(param)
    return {
        name: owner
        for params in in_buffer_order.values()
        for name, owner in zip(params, sorted(params, key=places.get), strict=True)
        if name is not owner
    }
