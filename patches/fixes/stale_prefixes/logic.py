"""Forgets cached prefixes once the weights that computed them have changed."""

from __future__ import annotations

from typing import Any

import torch
import torch.distributed as dist

from npu_adapter.patching import Original

_SAMPLES = 4096


def add_request(original: Original, self: Any, *args: Any, **kwargs: Any) -> Any:
    # A suspended engine may have given up its memory, and its model's.
    if not self.has_unfinished_requests() and not self.state.name.startswith("SUSPEND"):
        _forget_if_stale(self)
    return original(self, *args, **kwargs)


def resume(original: Original, self: Any) -> Any:
    result = original(self)
    if not self.context.total_request_count:
        _forget_if_stale(self)
    return result


def _forget_if_stale(engine: Any) -> None:
    context = engine.context
    if not context.enable_prefix_caching or context.prefix_caching_eviction_policy.name != "LRU":
        return  # No prefix outlives its requests.
    wrapper = engine.controller.inference_wrapped_model
    now = _fingerprint(wrapper.model)
    before, engine.weights_fingerprint = getattr(engine, "weights_fingerprint", now), now
    changed = torch.tensor([int(not torch.equal(before, now))], dtype=torch.int32, device="npu")
    for group in wrapper.tp_group, wrapper.pp_group:
        dist.all_reduce(changed, group=group)
    if not changed.item():
        return
    if hasattr(engine, "_weight_epoch"):
        engine._weight_epoch += 1
    else:
        context.reset()


@torch.no_grad()
def _fingerprint(model: torch.nn.Module) -> torch.Tensor:
    """From the values, since a collective or ``.data`` leaves no other trace. Samples show a small
    change of many, and each row's sum a change of a few."""
    parts = []
    for weight in filter(torch.numel, model.parameters()):
        flat = weight.flatten()
        parts += [flat[:: len(flat) // _SAMPLES + 1], torch.atleast_1d(weight).sum(-1).flatten()]
    return torch.cat([part.float() for part in parts])
