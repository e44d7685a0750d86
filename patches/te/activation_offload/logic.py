"""What Megatron's fine-grained activation offloading expects of TransformerEngine's layers."""

from __future__ import annotations

import functools
from types import SimpleNamespace
from typing import Any

import torch
import torch_npu
from torch import Tensor
from torch.utils.module_tracker import ModuleTracker

from npu_adapter.patching import Original, Overlay, bind, swapped

#: Megatron sets this while the tensors that autograd saves pass through its hooks.
switch = SimpleNamespace(CPUOffloadEnabled=False)
_experts = SimpleNamespace(storages=frozenset())
_autograd = ModuleTracker()  # Never entered: it only tells whether backward is running.


def linear_forward(original: Original) -> Original:
    @functools.wraps(original)
    def forward(ctx: Any, input: Any, weight: Any, *args: Any) -> Any:
        if switch.CPUOffloadEnabled:
            ctx.live_weight = weight
        return original(ctx, input, weight, *args)

    return forward


def linear_backward(original: Original) -> Original:
    """A weight comes back from the hooks as an alias, without what Megatron has noted on it."""

    @functools.wraps(original)
    def backward(ctx: Any, *gradients: Any) -> Any:
        if hasattr(ctx, "live_weight"):
            ctx = Overlay(ctx, saved_tensors=(ctx.saved_tensors[0], ctx.live_weight))
        return original(ctx, *gradients)

    return backward


def experts(original: Original, self: Any, *args: Any, **kwargs: Any) -> Any:
    """The grouped matmul saves views of the weights, which lack Megatron's mark."""
    with swapped(_experts, storages={p.untyped_storage().data_ptr() for p in self.parameters()}):
        return original(self, *args, **kwargs)


def needs_offloading(original: Original, self: Any, tensor: Tensor) -> bool:
    """A copy of a weight or of the shared mask frees nothing, and a released result has no data."""
    if not original(self, tensor):
        return False
    storage = tensor.untyped_storage()
    stays = tensor.dtype == torch.bool or storage.data_ptr() in _experts.storages
    return not stays and storage.nbytes() > 0


def offload(original: Original, *args: Any, **kwargs: Any) -> Any:
    """Nothing is freed by force. A norm of the keys, for one, still needs the storage that the
    values share. What only the offloaded module has saved is freed anyway."""
    call = bind(original, args, kwargs)
    call.arguments["forced_released_tensors"] = []
    return original(*call.args, **call.kwargs)


def is_finished(original: Original, self: Any, name: str) -> bool:
    """From 0.19 a chunk counts as finished as soon as nothing of it is on the host, even if only
    because its first modules keep their activations. The rest would go to the next chunk."""
    return self.find_next_group(name) is None


def mark_group(original: Original, tensor: Any, *args: Any, **kwargs: Any) -> Any:
    return original(tensor, *args, **kwargs) if _keeps_activations() else tensor


def switch_hooks(original: Original, *args: Any) -> Any:
    return original(*args) if _keeps_activations() else None


def _keeps_activations() -> bool:
    """Megatron knows a group's micro-batch only by counting, so nothing else may count: not a pass
    without gradients, and not its repetition in backward, whose results are needed at once."""
    return torch.is_grad_enabled() and not _autograd.is_bw


def reload(original: Original, self: Any, *args: Any, **kwargs: Any) -> Any:
    """A tensor that was not prefetched is fetched without a wait for its way out."""
    stream = torch_npu.npu.current_stream()
    if stream != self.h2d_stream:
        stream.wait_stream(self.d2h_stream)
    return original(self, *args, **kwargs)
