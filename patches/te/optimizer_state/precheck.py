"""Keeps a load that the optimizer refuses from changing the model.

Megatron reads the weights in place, and only then shows the optimizer its state. In ``torch_dist``
the optimizer's settings are read and checked first. In the other formats the old values are kept
on the host until the optimizer has accepted the new ones.
"""

from __future__ import annotations

import io
from typing import Any

import torch
from megatron.core.dist_checkpointing import serialization
from megatron.core.dist_checkpointing.dict_utils import nested_values
from megatron.core.dist_checkpointing.mapping import ShardedBase, ShardedObject
from torch.distributed import checkpoint

from npu_adapter.errors import CheckpointError
from npu_adapter.mcore.optimizer import groups, torch_state
from npu_adapter.mcore.optimizer.atomic_load import refuse
from npu_adapter.mcore.optimizer.templates import holders_of, unmarked
from npu_adapter.mcore.saving import reading
from npu_adapter.patches.te.optimizer_state.loss_scale import check_scaler
from npu_adapter.patching import Original, bind, swapped

MARK = "checked_before_reading"


def load(original: Original, sharded_state_dict: Any, *args: Any, **kwargs: Any) -> Any:
    """Around ``dist_checkpointing.load``."""
    is_marked = any(holders_of(MARK, sharded_state_dict))
    loaded = reading.before_load(_checked)(original, sharded_state_dict, *args, **kwargs)
    if is_marked:
        _take_steps_from_iteration(loaded[0] if isinstance(loaded, tuple) else loaded)
    return loaded


def _checked(template: Any, checkpoint_dir: Any) -> Any:
    (template, marked), folder = unmarked(MARK, template), str(checkpoint_dir)
    if not marked or (entries := reading.saved_entries(folder)) is None:
        return template
    common = serialization.load_common_state_dict(folder)
    for path, part, optimizer in marked:
        saved = common
        for key in path:
            saved = saved.get(key, {}) if isinstance(saved, dict) else {}
        saved = {**saved, **_read_objects(part, entries, folder)}
        _take_steps_from_iteration({"iteration": common.get("iteration"), "optimizer": saved})
        _check_settings(optimizer, saved)
        for value in nested_values(part):
            properties = getattr(entries.get(getattr(value, "key", "")), "properties", None)
            if properties and properties.dtype == torch.int16:
                raise refuse(torch_state.REMAINDERS)
    return template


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
    for _, inner in holders_of("param_groups", state.get("optimizer")):
        counters = [*inner["param_groups"], *inner.get("state", {}).values()]
        if all(isinstance(counter, dict) and counter.get("step") is None for counter in counters):
            for group in inner["param_groups"]:
                group.update({"step": iteration} if "betas" in group else {})


def load_checkpoint(original: Original, *args: Any, **kwargs: Any) -> Any:
    from megatron.training import checkpointing

    model, optimizer, *_ = bind(original, args, kwargs).arguments.values()
    read = checkpointing._load_base_checkpoint

    def load_base_checkpoint(*args: Any, **kwargs: Any) -> Any:
        template = kwargs.get("sharded_state_dict") or {}
        values = list(nested_values(template)) if "optimizer" in template else []
        if not any(isinstance(value, ShardedBase) for value in values):
            keep(values)
        state, *_, kind = result = read(*args, **kwargs)
        if kind is checkpointing.CheckpointType.LEGACY and not kwargs.get("rank0"):
            _take_steps_from_iteration(state)
            for chunk in model if "optimizer" in state else ():
                # Megatron's DDP has a list under the name of that method.
                keep([*chunk.parameters(), *torch.nn.Module.buffers(chunk)])
        return result

    if optimizer is None:
        return original(*args, **kwargs)
    watched = swapped(checkpointing, _load_base_checkpoint=load_base_checkpoint)
    with reading.restoring(on=CheckpointError) as keep, watched:
        return original(*args, **kwargs)
