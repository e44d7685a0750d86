"""Saves and loads the optimizers that hold whole parameters: Megatron's FP32Optimizer and
Float16OptimizerWithFloat16Params, and chains. Each function wraps the method of its name."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from megatron.core.dist_checkpointing.mapping import LocalNonpersistentObject

from npu_adapter.mcore.optimizer import groups, templates, torch_state
from npu_adapter.mcore.optimizer.atomic_load import all_or_nothing, refuse
from npu_adapter.mcore.optimizer.groups import Group
from npu_adapter.patches.te.optimizer_state import precheck
from npu_adapter.patches.te.optimizer_state.earlier_places import with_table_in_its_group
from npu_adapter.patches.te.optimizer_state.loss_scale import check_scaler
from npu_adapter.patching import Original


def _is_ours(optimizer: Any) -> bool:
    return torch_state.is_adam(optimizer.optimizer) or torch_state.is_sgd(optimizer.optimizer)


def _holds_dtensors(inner: Any) -> bool:
    return any(hasattr(p, "device_mesh") for group in inner.param_groups for p in group["params"])


def sharded_state_dict(
    original: Original,
    self: Any,
    model_sharded_state_dict: Any,
    is_loading: bool = False,
    *args: Any,
    **kwargs: Any,
) -> Any:
    # Under FSDP2, Megatron relies on loading in place.
    if not _is_ours(self) or _holds_dtensors(self.optimizer):
        sharded = original(self, model_sharded_state_dict, is_loading, *args, **kwargs)
        if is_loading and _is_ours(self):
            sharded[precheck.MARK] = templates.Mark(self)
        return sharded
    torch_state.allocate(self.optimizer)
    # Upstream's is_loading only allocates too, through a function that SGD and offloading lack.
    sharded = original(self, model_sharded_state_dict, False, *args, **kwargs)
    inner = sharded.get("optimizer", sharded)
    if isinstance(step := inner["state"].get("common_step"), torch.Tensor):
        inner["state"]["common_step"] = step.to("cpu", copy=True)
    elif torch_state.is_adam(self.optimizer) and self.optimizer.state and not is_loading:
        inner["state"]["common_step"] = torch.zeros(())
    if is_loading:
        inner[templates.BY_NAME] = LocalNonpersistentObject(True)
        templates.detach(sharded, self.optimizer)
        sharded[precheck.MARK] = templates.Mark(self)
    return sharded


def reorder_groups(
    original: Original, current_groups: Sequence[Group], state_dict_groups: Sequence[Group]
) -> list[Group]:
    if groups.splits_saved_groups(current_groups, state_dict_groups):
        return original(current_groups, state_dict_groups)
    merged = groups.in_live_order(current_groups, state_dict_groups)
    return [{**g, "params": s["params"]} for g, s in zip(merged, state_dict_groups, strict=False)]


def load_state_dict(original: Original, self: Any, state_dict: dict[str, Any]) -> None:
    if not _is_ours(self):
        return original(self, state_dict)
    with all_or_nothing() as changes:
        key = next((k for k in ("optimizer", "optimizer_state_dict") if k in state_dict), None)
        saved = state_dict[key] if key else state_dict
        live = self.optimizer.param_groups
        if groups.splits_saved_groups(live, saved["param_groups"]):
            changes.append(partial(original, self, state_dict))
            return None
        matched = groups.match(live, saved["param_groups"])
        sources = range(len(live)) if saved.get(templates.BY_NAME) else matched
        checked = _torch_state_dict(self, saved, matched, sources)
        if hasattr(self, "fp32_from_float16_groups"):
            masters = state_dict.get("fp32_from_fp16") or state_dict["fp32_from_fp16_params"]
            masters = with_table_in_its_group(masters, self.float16_groups, sources)
            masters = [masters[j] for j in sources]
            _check_master_weights(self, masters)
            checked = {**state_dict, "optimizer": checked, "fp32_from_fp16_params": masters}
            if self.grad_scaler and "grad_scaler" in state_dict:
                check_scaler(self.grad_scaler, state_dict["grad_scaler"])
        changes.append(partial(original, self, checked))
    return None


def load_chain(original: Original, self: Any, state_dict: Any) -> None:
    with all_or_nothing():
        if len(self.chained_optimizers) == 1 and isinstance(state_dict, list):
            raise refuse(f"it holds {len(state_dict)} chained optimizers, where this job has one")
        return original(self, state_dict)


def _torch_state_dict(
    optimizer: Any, saved: dict[str, Any], matched: Sequence[int], sources: Sequence[int]
) -> dict[str, Any]:
    """Return what torch's optimizer expects: its own order, and a step tensor per parameter."""
    inner = optimizer.optimizer
    states = dict(saved["state"])
    common_step = states.pop("common_step", None)
    checked: dict[str, Any] = {"state": {}, "param_groups": []}
    numbers: Any = [group["params"] for group in saved["param_groups"]]
    numbers = with_table_in_its_group(numbers, torch_state.model_parameters(optimizer), sources)
    for live, j, source in zip(inner.param_groups, matched, sources, strict=True):
        ids = numbers[source]
        if len(ids) != len(live["params"]):
            raise refuse(f"a group has {len(ids)} parameters, where {len(live['params'])} are due")
        group = {**groups.merge(live, saved["param_groups"][j]), "params": ids}
        group.pop("step", None)
        checked["param_groups"].append(group)
        for index, param in zip(ids, live["params"], strict=True):
            state = dict(states.get(index, {}))
            if not state and not (states and _steps_every_parameter(optimizer)):
                continue
            if torch_state.is_adam(inner):
                _check_shapes(state, torch_state.MOMENTS, index, param)
                step = state.get("step", common_step)
                if step is None:
                    step = torch_state.step_of_groups(saved["param_groups"])
                state["step"] = torch.tensor(torch_state.as_step(step), dtype=torch.float32)
            elif state.get("momentum_buffer") is not None:
                _check_shapes(state, ["momentum_buffer"], index, param)
            checked["state"][index] = state
    return checked


def _steps_every_parameter(optimizer: Any) -> bool:
    """Under Megatron's DDP even an unused parameter has a gradient, and therefore a state."""
    params = getattr(optimizer, "float16_groups", None) or [optimizer.get_parameters()]
    return any(hasattr(param, "main_grad") for group in params for param in group)


def _check_shapes(state: dict[str, Any], names: Sequence[str], index: Any, param: Any) -> None:
    for name in names:
        found = list(state[name].shape) if name in state else "missing"
        if found != list(param.shape):
            raise refuse(f"{name} of parameter {index} is {found}, not {list(param.shape)}")


def _check_master_weights(optimizer: Any, saved: Sequence[Sequence[torch.Tensor]]) -> None:
    for index, (ours, theirs) in enumerate(
        zip(optimizer.fp32_from_float16_groups, saved, strict=True)
    ):
        # From 0.21 some parameters stay in fp32, and Megatron sorts the older lists out itself.
        sorts_out = hasattr(optimizer, "_load_main_params_saved_before_fp32_marking")
        if sorts_out and len(theirs) > len(ours):
            continue
        if [p.shape for p in ours] != [p.shape for p in theirs]:
            raise refuse(
                f"the {len(theirs)} fp32 master weights of group {index} do not have the shapes "
                f"of this model's {len(ours)}"
            )


def loss_scale_state(original: Original, self: Any) -> dict[str, Any]:
    """The scale is pickled as it is, and only a host with NPUs can unpickle an NPU tensor."""
    state = original(self)
    return {**state, "scale": state["scale"].to("cpu", copy=True)}
