"""fp32 parameters in the offloading optimizer."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from npu_adapter.patching.in_call import bind


def with_detached_shards(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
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
    original(self)
    for param, stepped in self.param_to_inner_param.items():
        gradient = getattr(param, "decoupled_grad", None)
        if stepped is param and gradient is not None:
            param.grad = gradient.to(param.dtype)
