"""The state that ms-swift loses: each rank's random numbers, and the precision of router biases."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import torch.distributed as dist
from megatron.core import dist_checkpointing, parallel_state
from megatron.core.dist_checkpointing.mapping import ShardedObject

from npu_adapter.patching.in_call import swapped

# Within the first of upstream's states, where a job without the patch ignores it.
_EVERY_RANK = "states_by_data_and_context_parallel_rank"


def _replicas() -> Any:
    return parallel_state.get_data_parallel_group(with_context_parallel=True)


def random_state_of_every_rank(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """Dropout draws a number for each token, and the replicas see different numbers of tokens."""
    saved, group = original(*args, **kwargs), _replicas()
    if isinstance(saved, ShardedObject) and group.size() > 1:
        own = saved.data[parallel_state.get_data_parallel_rank() if len(saved.data) > 1 else 0]
        states = [None] * group.size()
        dist.all_gather_object(states, own, group=group)
        saved.data[0] = {**saved.data[0], _EVERY_RANK: states}
    return saved


def resume_from_own_random_state(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    load = functools.partial(_load_with_own_random_state, dist_checkpointing.load)
    with swapped(dist_checkpointing, load=load):
        return original(*args, **kwargs)


def _load_with_own_random_state(load: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    state, group = load(*args, **kwargs), _replicas()
    saved = state.get("rng_state")
    if saved and len(states := saved[0].get(_EVERY_RANK, ())) == group.size():
        state["rng_state"] = [states[group.rank()]] * len(saved)
    return state


def wrap_keeping_router_biases(
    original: Callable[..., Any], args: Any, models: Any, *more: Any, **kwargs: Any
) -> Any:
    """The model is cast to 16 bits after it is loaded. The router widens its bias again, but the
    differences between experts can be smaller than what the cast rounds away."""
    kept = [
        (module, name, buffer.clone())
        for model in models
        for module in model.modules()
        for name, buffer in module.named_buffers(recurse=False)
        if name.startswith("expert_bias")
    ]
    wrapped = original(args, models, *more, **kwargs)
    for module, name, values in kept:
        setattr(module, name, values.to(getattr(module, name).device))
    return wrapped
