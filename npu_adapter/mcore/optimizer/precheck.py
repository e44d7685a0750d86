"""Keeps a load that the optimizer refuses from changing the model.

Megatron reads the weights in place, and only then shows the optimizer its state. In ``torch_dist``
the optimizer's settings are read and checked first. In the other formats the old values are kept
on the host until the optimizer has accepted the new ones.
"""

from __future__ import annotations

import io
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch
from megatron.core.dist_checkpointing import serialization
from megatron.core.dist_checkpointing.dict_utils import dict_list_map_outplace, nested_values
from megatron.core.dist_checkpointing.mapping import (
    LocalNonpersistentObject,
    ShardedBase,
    ShardedObject,
)
from torch.distributed import checkpoint
from torch.distributed.tensor import DTensor

from npu_adapter.errors import CheckpointError
from npu_adapter.mcore.optimizer import groups, torch_state
from npu_adapter.mcore.optimizer.atomic_load import refuse
from npu_adapter.mcore.optimizer.loss_scale import check_scaler
from npu_adapter.mcore.saving import reading
from npu_adapter.patching.in_call import bind, swapped

Method = Callable[..., Any]
Keys = tuple[Any, ...]

_MARK = "checked_before_reading"


class _Mark(LocalNonpersistentObject):
    """Leads from a template to its optimizer."""

    def __init__(self, optimizer: Any) -> None:
        super().__init__(None)
        self.optimizer = optimizer


def mark(template: dict[Any, Any], optimizer: Any) -> None:
    template[_MARK] = _Mark(optimizer)


def _holding(key: str, node: Any, path: Keys = ()) -> Iterator[tuple[Keys, dict[Any, Any]]]:
    """The outermost dicts that have this key."""
    if isinstance(node, dict) and key in node:
        yield path, node
    elif isinstance(node, dict | list):
        for name, child in node.items() if isinstance(node, dict) else enumerate(node):
            yield from _holding(key, child, (*path, name))


def load(
    original: Method, sharded_state_dict: Any, checkpoint_dir: Any, *args: Any, **kwargs: Any
) -> Any:
    """Around ``dist_checkpointing.load``."""
    template = sharded_state_dict
    with reading.before_load(original, template, checkpoint_dir, *args, **kwargs):
        if is_marked := any(_holding(_MARK, template)):
            template = dict_list_map_outplace(lambda value: value, template)
            _check(template, str(checkpoint_dir))
    loaded = original(template, checkpoint_dir, *args, **kwargs)
    if is_marked:
        _take_steps_from_iteration(loaded[0] if isinstance(loaded, tuple) else loaded)
    return loaded


def _check(template: Any, folder: str) -> None:
    marked = [(path, part, part.pop(_MARK)) for path, part in list(_holding(_MARK, template))]
    if (entries := reading.saved_entries(folder)) is None:
        return
    common = serialization.load_common_state_dict(folder)
    for path, part, its_mark in marked:
        saved = common
        for key in path:
            saved = saved.get(key, {}) if isinstance(saved, dict) else {}
        saved = {**saved, **_read_objects(part, entries, folder)}
        _take_steps_from_iteration({"iteration": common.get("iteration"), "optimizer": saved})
        _check_settings(its_mark.optimizer, saved)
        for value in nested_values(part):
            properties = getattr(entries.get(getattr(value, "key", "")), "properties", None)
            if properties and properties.dtype == torch.int16:
                raise refuse(torch_state.REMAINDERS)


def _read_objects(part: dict[Any, Any], entries: dict[str, Any], folder: str) -> dict[Any, Any]:
    """Some formats keep the settings of each model-parallel rank apart from the common state."""
    keys = {
        name: value.unique_key
        for name in ("optimizer", "grad_scaler")
        if isinstance(value := part.get(name), ShardedObject) and value.unique_key in entries
    }
    objects: dict[str, Any] = {key: io.BytesIO() for key in keys.values()}
    if objects:
        with reading.reading():
            checkpoint.load(objects, storage_reader=reading.reader_of(folder), no_dist=True)
    return {name: objects[key][0] for name, key in keys.items()}


def _check_settings(optimizer: Any, saved: dict[Any, Any]) -> None:
    inner = saved.get("optimizer", saved)
    # With no optimizer in the checkpoint, Megatron finds its tensors missing before it reads any.
    if "param_groups" not in inner:
        return
    groups.match(optimizer.optimizer.param_groups, inner["param_groups"])
    if torch_state.is_adam(optimizer.optimizer):
        torch_state.saved_step(inner)
    if getattr(optimizer, "grad_scaler", None) and "grad_scaler" in saved:
        check_scaler(optimizer.grad_scaler, saved["grad_scaler"])


def _take_steps_from_iteration(state: dict[str, Any]) -> None:
    """FusedAdam counts no steps in a group that is empty on the rank that saves it."""
    if not isinstance(iteration := state.get("iteration"), int):
        return
    for _, inner in _holding("param_groups", state.get("optimizer")):
        counters = [*inner["param_groups"], *inner.get("state", {}).values()]
        if all(isinstance(counter, dict) and counter.get("step") is None for counter in counters):
            for group in inner["param_groups"]:
                group.update({"step": iteration} if "betas" in group else {})


def load_checkpoint(original: Method, *args: Any, **kwargs: Any) -> Any:
    from megatron.training import checkpointing

    model, optimizer, *_ = bind(original, args, kwargs).arguments.values()
    read = checkpointing._load_base_checkpoint
    kept: list[tuple[torch.Tensor, torch.Tensor]] = []

    def load_base_checkpoint(*args: Any, **kwargs: Any) -> Any:
        template = kwargs.get("sharded_state_dict") or {}
        values = list(nested_values(template)) if "optimizer" in template else []
        if not any(isinstance(value, ShardedBase) for value in values):
            kept.extend(_copies(values))
        state, *_, kind = result = read(*args, **kwargs)
        if kind is checkpointing.CheckpointType.LEGACY and not kwargs.get("rank0"):
            _take_steps_from_iteration(state)
            for chunk in model if "optimizer" in state else ():
                # Megatron's DDP has a list under the name of that method.
                kept.extend(_copies([*chunk.parameters(), *torch.nn.Module.buffers(chunk)]))
        return result

    if optimizer is None:
        return original(*args, **kwargs)
    try:
        with swapped(checkpointing, _load_base_checkpoint=load_base_checkpoint):
            return original(*args, **kwargs)
    except CheckpointError:
        for tensor, before in kept:
            tensor.copy_(before)
        raise


def _copies(values: Iterable[Any]) -> Iterator[tuple[torch.Tensor, torch.Tensor]]:
    for value in values:
        if isinstance(value, torch.Tensor):
            local = (value.to_local() if isinstance(value, DTensor) else value).detach()
            if not local.is_meta and local.untyped_storage().nbytes():
                yield local, local.to("cpu", copy=True)
