"""Gradients and optimizer state under Megatron-FSDP."""

from __future__ import annotations

from types import SimpleNamespace
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed.tensor import DTensor

from npu_adapter.mcore.optimizer import torch_state
from npu_adapter.mcore.options.speed_only import replace_speed_only
from npu_adapter.patching import Original, bind, swapped


def without_fusion(original: Original, *args: Any, **kwargs: Any) -> Any:
    """Autograd delivers the weight gradients, and Megatron-FSDP adds them up itself."""
    given = bind(original, args, kwargs).arguments
    layers = list(given["module"].modules())
    owners: list[Any] = [
        given["config"],
        *layers,
        *(getattr(layer, "config", None) for layer in layers),
    ]
    for owner in owners:
        if getattr(owner, "gradient_accumulation_fusion", False):
            settings = SimpleNamespace(use_megatron_fsdp=True, gradient_accumulation_fusion=True)
            replace_speed_only(settings)
            owner.gradient_accumulation_fusion = settings.gradient_accumulation_fusion
    return original(*args, **kwargs)


def preprocess(original: Original, *args: Any, **kwargs: Any) -> Any:
    """Megatron looks SwiGLU's weights up through a Float16Module, which an fp32 model lacks."""
    model = bind(original, args, kwargs).arguments["model"]
    parameters, look_up = dict(model.named_parameters()), model.get_parameter

    def get_parameter(name: str) -> Any:
        shorter = name.removeprefix("module.")
        return look_up(shorter if name not in parameters and shorter in parameters else name)

    with swapped(model, get_parameter=get_parameter):
        return original(*args, **kwargs)


def _is_adam(optimizer: Any) -> bool:
    return optimizer.optimizer is not None and torch_state.is_adam(optimizer.optimizer)


def allocate_state(original: Original, self: Any) -> None:
    """Megatron steps with zero gradients for this, which decays the weights and the moments."""
    if _is_adam(self):
        torch_state.allocate(self.optimizer)
    else:
        original(self)


def sharded_state(original: Original, self: Any, is_loading: bool = False) -> Any:
    """A rank never steps a parameter of which it holds nothing, so it has no state for it."""
    if _is_adam(self):
        torch_state.allocate(self.optimizer)
        _share_the_step(self.optimizer)
    return original(self, is_loading)


def _share_the_step(adam: Any) -> None:
    """Any rank's copy of a count may be the one that is saved."""
    params = [param for group in adam.param_groups for param in group["params"]]
    if not params:
        return
    step = max(int(state["step"]) for state in adam.state.values())
    if isinstance(first := params[0], DTensor):
        largest = torch.tensor([step], dtype=torch.int32, device=first.device)
        for group in first.device_mesh.get_all_groups():
            dist.all_reduce(largest, dist.ReduceOp.MAX, group)
        step = int(largest)
    torch_state.set_step(adam, step)
