"""Each rank's random state in ms-swift's checkpoints."""

from __future__ import annotations

import functools
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

import torch.distributed as dist
from megatron.core import dist_checkpointing, parallel_state
from megatron.core.dist_checkpointing.mapping import ShardedObject
from torch.distributed.checkpoint import FileSystemReader

from npu_adapter.patching import Original, swapped

# Within the first of upstream's states, where a job without the patch ignores it.
_EVERY_RANK = "states_by_data_and_context_parallel_rank"


def _replicas() -> Any:
    return parallel_state.get_data_parallel_group(with_context_parallel=True)


def _own_key() -> str:
    return f"rank {dist.get_rank()} of {dist.get_world_size()}"


def _own(states: list[Any]) -> Any:
    return states[parallel_state.get_data_parallel_rank() if len(states) > 1 else 0]


def random_state_of_every_rank(original: Original, *args: Any, **kwargs: Any) -> Any:
    """Dropout draws a number for each token, and the replicas see different numbers of tokens."""
    saved, group = original(*args, **kwargs), _replicas()
    if isinstance(saved, ShardedObject) and group.size() > 1:
        states = [None] * group.size()
        dist.all_gather_object(states, _own(saved.data), group=group)
        saved.data[0] = {**saved.data[0], _EVERY_RANK: states}
    elif isinstance(saved, dict) and group.size() > 1:  # Megatron-FSDP's layout.
        (states,) = saved.values()
        # torch would split a dict into an entry for each of its values.
        saved[_own_key()] = SimpleNamespace(**_own(states))
    return saved


def resume_from_own_random_state(original: Original, *args: Any, **kwargs: Any) -> Any:
    load = functools.partial(_load_with_own_random_state, dist_checkpointing.load)
    with swapped(dist_checkpointing, load=load):
        return original(*args, **kwargs)


def _load_with_own_random_state(load: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    state, group = load(*args, **kwargs), _replicas()
    saved = state.get("rng_state")
    if saved and len(states := saved[0].get(_EVERY_RANK, ())) == group.size():
        state["rng_state"] = [states[group.rank()]] * len(saved)
    return state


def load_fsdp_with_own_random_state(
    original: Original, args: Any, state_dict: Any, model: Any, checkpoint_dir: str
) -> Any:
    """A checkpoint of other ranks, or of a job without the patch, has only upstream's states."""
    key, entries = _own_key(), FileSystemReader(checkpoint_dir).read_metadata().state_dict_metadata
    if f"rng_state.{key}" not in entries:
        state_dict.get("rng_state", {}).pop(key, None)
    state = original(args, state_dict, model, checkpoint_dir)
    if own := state.get("rng_state", {}).pop(key, None):
        for states in state["rng_state"].values():
            states[:] = [vars(own)] * len(states)
    return state
