"""Gradients and optimizer state under Megatron-FSDP."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed.tensor import DTensor

from npu_adapter.log import is_rank_zero, warn_once
from npu_adapter.mcore.optimizer import torch_state
from npu_adapter.patching.in_call import bind, swapped

Method = Callable[..., Any]


def without_fusion(original: Method, *args: Any, **kwargs: Any) -> Any:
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
            owner.gradient_accumulation_fusion = False
            if is_rank_zero():
                warn_once(
                    "--gradient-accumulation-fusion is disabled under Megatron-FSDP, where it "
                    "needs TransformerEngine. Only speed changes."
                )
    return original(*args, **kwargs)


def scale_on_arrival(original: Method, self: Any, *args: Any, **kwargs: Any) -> None:
    """Megatron-FSDP scales gradients as it reduces them, and gets that wrong in two cases.

    A group of one rank adds up its micro-batches in the buffer that is scaled, so the scale is
    repeated or missed. And an average in the collective drops the experts' scale.
    """
    original(self, *args, **kwargs)
    for group in self.parameter_groups:
        helpers = (getattr(group, name, None) for name in ("hfsdp_helper_gbuf", "hsdp_gbuf"))
        buffers = [b for b in (*helpers, group.main_grad_buffer) if b is not None]
        scale = buffers[0].gradient_scaling_factor if buffers else None
        if scale in (None, 1):
            continue
        if buffers[0].data_parallel_group.size() == 1 or self.ddp_config.average_in_collective:
            for buffer in buffers:
                buffer.gradient_scaling_factor = 1.0
            for param in group.params:
                if param.requires_grad:
                    param.register_hook(functools.partial(torch.mul, other=scale))


def preprocess(original: Method, *args: Any, **kwargs: Any) -> Any:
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


def allocate_state(original: Method, self: Any) -> None:
    """Megatron steps with zero gradients for this, which decays the weights and the moments."""
    if _is_adam(self):
        torch_state.allocate(self.optimizer)
    else:
        original(self)


def sharded_state(original: Method, self: Any, is_loading: bool = False) -> Any:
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
