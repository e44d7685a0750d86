"""The offloading optimizer's fp32 parameters, and its copies of the weights."""

from __future__ import annotations

import contextlib
import itertools
from collections.abc import Callable
from typing import Any

import torch
import torch_npu

from npu_adapter.mcore.optimizer.torch_state import is_offloading
from npu_adapter.patching import Original, bind, swapped


def with_detached_shards(original: Original, *args: Any, **kwargs: Any) -> Any:
    """An fp32 parameter's shard is a view within autograd, and torch's optimizers take leaves."""
    groups = original(*args, **kwargs)
    given = bind(original, args, kwargs).arguments
    if not given["config"].optimizer_cpu_offload:
        return groups
    _, _, _, fp32_shards, _ = groups
    for shards, ranges in zip(fp32_shards, given["opt_group_ranges"], strict=True):
        leaves = {id(shard): _leaf(shard) for shard in shards}
        for tensors in (shards, ranges["orig_group"]["params"]):
            tensors[:] = [leaves.get(id(tensor), tensor) for tensor in tensors]
    return groups


def _leaf(shard: Any) -> Any:
    leaf = shard.detach()
    vars(leaf).update(vars(shard))
    return leaf


def set_gradients(original: Callable[..., None], self: Any) -> None:
    """An fp32 parameter that stays on the device has no copy, and only copies get a gradient."""
    # Ahead of the gradients, on their stream: the host's step waits for those.
    _read_fp32_weights(self, non_blocking=True)
    with contextlib.ExitStack() as stack:
        for param, gradient in vars(self).pop("widened_gradients", {}).items():
            stack.enter_context(swapped(param, decoupled_grad=gradient))
        original(self)
        for param, stepped in self.param_to_inner_param.items():
            gradient = getattr(param, "decoupled_grad", None)
            if stepped is param and gradient is not None:
                param.grad = gradient.to(param.dtype)


def register_hooks(original: Callable[..., None], self: Any) -> None:
    """A checkpoint holds the host's copies, also one that is saved before the next step."""
    original(self)
    self.register_state_dict_pre_hook(_read_fp32_weights)
    if self.overlap_cpu_optimizer_d2h_h2d and not hasattr(self, "_set_gpu_optimizer_grads"):
        self.register_step_pre_hook(_widen_gradients)
        self.register_step_post_hook(_wait_for_weights)


def _widen_gradients(optimizer: Any, args: Any, kwargs: Any) -> None:
    """On the stream that steps them, which leaves the copying stream nothing to cast."""
    optimizer.widened_gradients = {
        param: gradient.to(stepped.dtype)
        for param, stepped in optimizer.param_to_inner_param.items()
        if param not in optimizer.gpu_params_map_cpu_copy
        and (gradient := getattr(param, "decoupled_grad", param.grad)) is not None
    }


def _wait_for_weights(optimizer: Any, args: Any, kwargs: Any) -> None:
    torch_npu.npu.current_stream().wait_stream(optimizer._h2d_stream)


@torch.no_grad()
def _read_fp32_weights(optimizer: Any, non_blocking: bool = False) -> None:
    """An fp32 parameter is its own master, so nobody tells the optimizer when it changes."""
    for param, on_host in optimizer.gpu_params_map_cpu_copy.items():
        if param.dtype == torch.float32:
            on_host.copy_(param, non_blocking=non_blocking)


@torch.no_grad()
def reload_weights(original: Callable[..., None], self: Any, *args: Any, **kwargs: Any) -> None:
    """Upstream misses some masters, on 0.12 all, and ignores a state dict of wider weights."""
    original(self, *args, **kwargs)
    if not is_offloading(self.optimizer):
        return
    state_dict = args[0] if args else kwargs.get("state_dict")
    sources = self._build_model_param_to_state_dict_param_map(state_dict) if state_dict else {}
    stepped = self.optimizer.param_to_inner_param
    # Megatron-FSDP has no such groups, and steps the main weights that a load fills.
    for model, kind in ("fp32", "fp32"), ("float16", "float16"), ("float16", "fp32_from_float16"):
        groups = (
            getattr(self, f"{name}_groups", []) for name in (f"model_{model}", f"shard_{kind}")
        )
        for param, shard in zip(*map(itertools.chain.from_iterable, groups), strict=True):
            if shard in stepped:
                span = self._get_model_param_range_map(param)["param"]
                values = sources.get(param, param).view(-1)[span.start : span.end]
                shard.copy_(values)
                stepped[shard].copy_(values)
