"""Saves and loads Megatron's distributed optimizer. Each function wraps the method of its name."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any
from weakref import WeakKeyDictionary

import torch

from npu_adapter.checkpoint.agreement import failing_together
from npu_adapter.errors import CheckpointError
from npu_adapter.mcore.optimizer import groups, templates, torch_state
from npu_adapter.mcore.optimizer.atomic_load import all_or_nothing, refuse
from npu_adapter.mcore.optimizer.expert_order import is_in_another_order
from npu_adapter.mcore.optimizer.sliced_adam import MASTER, SlicedAdam
from npu_adapter.mcore.saving import integrity
from npu_adapter.patches.te.optimizer_state import loss_scale, precheck
from npu_adapter.patches.te.optimizer_state.earlier_places import shards_to_their_owners
from npu_adapter.patching import Original, swapped

_before_load: WeakKeyDictionary[Any, tuple[Any, ...]] = WeakKeyDictionary()


def _is_plain(optimizer: Any) -> bool:
    """Megatron-FSDP keeps its state another way, and a stub has none."""
    flags = ("use_megatron_fsdp", "use_custom_fsdp")
    return optimizer.optimizer is not None and not any(
        getattr(optimizer.ddp_config, flag, False) for flag in flags
    )


def _is_ours(optimizer: Any) -> bool:
    return _is_plain(optimizer) and torch_state.is_adam(optimizer.optimizer)


def state_dict(original: Original, self: Any) -> dict[str, Any]:
    if not _is_ours(self):
        return original(self)
    inner = self.optimizer
    torch_state.allocate(inner)
    # Upstream insists on finding a step, also on a rank whose shard holds only padding.
    if not inner.state:
        inner.state["no parameters"] = {"step": torch.zeros(())}
    try:
        step = int(next(iter(inner.state.values()))["step"])
        saved = original(self)
    finally:
        inner.state.pop("no parameters", None)
    for group in saved["optimizer"]["param_groups"]:
        # What FusedAdam reads from a group, should the checkpoint go to a GPU.
        group["step"] = step
        group.setdefault("bias_correction", True)
        for key in groups.NOT_SAVED:
            group.pop(key, None)
    return saved


def sharded_state_dict(original: Original, self: Any, *args: Any, **kwargs: Any) -> Any:
    sharded = original(self, *args, **kwargs)
    is_loading = args[1] if len(args) > 1 else kwargs.get("is_loading", False)
    if is_loading and _is_ours(self):
        templates.detach(sharded, self.optimizer)
        sharded[precheck.MARK] = templates.Mark(self)
    elif "param_to_group_meta" in sharded and self.grad_scaler:
        sharded.setdefault(loss_scale.KEY, loss_scale.IfSaved(self.grad_scaler.state_dict()))
    return sharded


def load_state_dict(original: Original, self: Any, state_dict: dict[str, Any]) -> None:
    if self.optimizer is None:
        return original(self, state_dict)
    if not _is_plain(self):
        return _load_under_fsdp(original, self, state_dict)
    inner = self.optimizer
    with all_or_nothing() as changes:
        saved_groups = state_dict["optimizer"]["param_groups"]
        merged = groups.in_live_order(inner.param_groups, saved_groups)
        step = torch_state.step_of_groups(saved_groups)
        # Upstream is shown the live groups, which it cannot fail to match. It is left to walk the
        # sharding format, whose tensors reach `set_shard`.
        own = [{**group, "step": step} for group in inner.param_groups]
        rest = {**state_dict, "optimizer": {"param_groups": own}}
        if not torch_state.is_adam(inner):
            original(self, rest)
            _set_groups(inner, [{**group, "step": step} for group in merged])
            return None
        torch_state.allocate(inner)
        if "param_state" not in state_dict:
            changes.append(partial(_remember_settings, self, step))
        if self.grad_scaler and "grad_scaler" in state_dict:
            loss_scale.check_scaler(self.grad_scaler, state_dict["grad_scaler"])
            rest["grad_scaler"] = self.grad_scaler.state_dict()
            changes.append(partial(self.grad_scaler.load_state_dict, state_dict["grad_scaler"]))
        with _steps_preserved(inner), shards_to_their_owners(self):
            original(self, rest)
        # A step count in a live group would only go stale.
        settings = [{k: v for k, v in group.items() if k != "step"} for group in merged]
        changes.append(partial(_set_groups, inner, settings))
        changes.append(partial(torch_state.set_step, inner, step))
    return None


def _load_under_fsdp(original: Original, self: Any, state_dict: dict[str, Any]) -> None:
    scale = state_dict.get(loss_scale.KEY) if self.grad_scaler else None
    if scale:
        loss_scale.check_scaler(self.grad_scaler, scale)
    try:
        original(self, state_dict)
    except (LookupError, ValueError, AssertionError) as error:
        raise refuse(f"it is incomplete or of another layout ({error!r})") from error
    if scale:
        self.grad_scaler.load_state_dict(scale)


def _step_of(inner: Any) -> int:
    return next((int(state["step"]) for state in inner.state.values()), 0)


def _remember_settings(self: Any, loaded_step: int) -> None:
    """The torch format loads the tensors in a second call, which may yet be refused."""
    inner = self.optimizer
    settings = [dict(group) for group in inner.param_groups]
    scale = self.grad_scaler.state_dict() if self.grad_scaler else None
    _before_load[self] = loaded_step, settings, _step_of(inner), scale


def _restore_settings(self: Any) -> None:
    loaded_step, settings, step, scale = _before_load[self]
    if _step_of(self.optimizer) == loaded_step:
        _set_groups(self.optimizer, settings)
        torch_state.set_step(self.optimizer, step)
        if scale:
            self.grad_scaler.load_state_dict(scale)


def _set_groups(inner: Any, settings: list[groups.Group]) -> None:
    for group, new in zip(inner.param_groups, settings, strict=True):
        group.pop("step", None)
        group.update(new)


@contextmanager
def _steps_preserved(inner: Any) -> Iterator[None]:
    """Keep upstream from giving all parameters one step tensor and equal groups one setting."""
    steps = [(state, state["step"]) for state in inner.state.values()]
    try:
        with swapped(inner, load_state_dict=lambda state_dict: None):
            yield
    finally:
        for state, step in steps:
            state["step"] = step


def get_shard(original: Original, self: Any, model_param: torch.Tensor) -> dict[str, Any]:
    """The step count is saved with the groups. Upstream would take it for a shard."""
    if not _is_ours(self):
        return original(self, model_param)
    if isinstance(self.optimizer, SlicedAdam):
        return self.optimizer.wide_state(_shard_of(self, model_param))
    shard = {name: value for name, value in original(self, model_param).items() if name != "step"}
    if "master_param" in shard:
        # The same values. Offloaded ones are pinned, and torch refuses a mix of pinned and not.
        shard["master_param"] = shard["param"]
    return shard


def set_shard(original: Original, self: Any, model_param: Any, tensors: dict[str, Any]) -> None:
    if not _is_ours(self):
        return original(self, model_param, tensors)
    inner, shard = self.optimizer, _shard_of(self, model_param)
    pairs = [("param", shard), *((name, inner.state[shard][name]) for name in torch_state.MOMENTS)]
    if torch_state.is_offloading(inner):
        pairs.append(("param", inner.param_to_inner_param[shard]))
    with all_or_nothing() as changes:
        for name, live in pairs:
            saved = tensors.get(name)
            if not isinstance(saved, torch.Tensor) or saved.shape != live.shape:
                found = list(saved.shape) if isinstance(saved, torch.Tensor) else "missing"
                raise refuse(
                    f"{name} for a parameter of shape {list(model_param.shape)} is {found}, where "
                    f"this rank's shard is {list(live.shape)}"
                )
            if not isinstance(inner, SlicedAdam):
                changes.append(partial(live.detach().copy_, saved.detach()))
            elif name != "param":
                changes.append(partial(inner.set_wide, shard, name, saved.detach()))
            else:
                _refuse_remainders(saved)
                changes.append(partial(inner.set_wide, shard, MASTER, saved.detach()))
    return None


def _shard_of(optimizer: Any, model_param: Any) -> torch.Tensor:
    group, position = optimizer.model_param_group_index_map[model_param]
    return optimizer.optimizer.param_groups[group]["params"][position]


def _refuse_remainders(master: torch.Tensor) -> None:
    """TransformerEngine saves its remainders under the masters' name, and a load widens them."""
    sample = master.detach()[:1024].cpu().float()
    if len(sample) > 1 and torch.equal(sample, sample.round()) and 256 < sample.abs().max() < 2**16:
        raise refuse(torch_state.REMAINDERS)


def gather_parameter_state(original: Original, self: Any, *args: Any, **kwargs: Any) -> Any:
    """A save may come before the first step, or after nothing but skipped ones."""
    if _is_ours(self):
        torch_state.allocate(self.optimizer)
    return original(self, *args, **kwargs)


def scatter_parameter_state(original: Original, self: Any, state_dict: Any, **kwargs: Any) -> None:
    if not _is_ours(self):
        return original(self, state_dict, **kwargs)
    torch_state.allocate(self.optimizer)
    if not kwargs.get("update_legacy_format"):
        _refuse_on_all_ranks(self, lambda: _gathered_state_fault(self, state_dict))
    elif isinstance(self.optimizer, SlicedAdam):
        raise refuse("the legacy format is read only into plain fp32 state on the device")
    with all_or_nothing(), shards_to_their_owners(self):
        return original(self, state_dict, **kwargs)


def load_parameter_state(original: Original, self: Any, filename: Any, **kwargs: Any) -> None:
    """Serves the chained optimizer too, whose members share one file."""
    members = getattr(self, "chained_optimizers", [self])
    try:
        for member in members:
            if hasattr(member, "load_parameter_state_from_dp_zero") and _is_plain(member):
                _refuse_on_all_ranks(member, lambda: _file_fault(filename))
        with all_or_nothing():
            return original(self, filename, **kwargs)
    except CheckpointError:
        for member in filter(_before_load.__contains__, members):
            _restore_settings(member)
        raise
    finally:
        for member in members:
            _before_load.pop(member, None)


def _refuse_on_all_ranks(optimizer: Any, find_fault: Callable[[], str | None]) -> None:
    """Only the first data-parallel rank reads gathered state. The others would wait for it."""
    if (group := optimizer.data_parallel_group_gloo) is not None:
        with failing_together(group):
            if group.rank() == 0 and (fault := find_fault()):
                raise refuse(fault)


def _file_fault(filename: Any) -> str | None:
    fault = integrity.fault_of_file(filename) if isinstance(filename, str | os.PathLike) else None
    return fault and f"{filename} {fault}"


def _gathered_state_fault(optimizer: Any, saved: Any) -> str | None:
    if not isinstance(saved, dict):
        return "its parameter state is missing, or is that of another number of optimizers"
    for index, buffer in enumerate(optimizer.buffers):
        # One entry, under a dtype key whose spelling changes with the release.
        tensors: dict[str, Any] = next(iter(saved.get(index, {}).values()), {})
        for name in ("param", *torch_state.MOMENTS):
            found = tensors[name].numel() if name in tensors else 0
            if found != buffer.numel_unpadded:
                return (
                    f"{name} of buffer {index} has {found} elements, where this model has "
                    f"{buffer.numel_unpadded}"
                )
        if is_in_another_order(tensors["param"], buffer):
            return (
                "it is saved as flat buffers whose parameters lie in another order, as after a "
                "change of --transformer-impl or --moe-grouped-gemm"
            )
    return None
