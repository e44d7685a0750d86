"""Megatron's token dispatchers: one wait for the host, and rows in the order that costs least.

Megatron lays the experts' gradients out last expert first, and the kernel that adds to them walks
forward through rows and gradients alike. So a layer whose experts are Megatron's own has its rows
sorted last expert first. That stays within one rank, and the counts stay in the experts' order.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from megatron.core.transformer.moe import experts, token_dispatcher
from torch import Tensor

from npu_adapter.mcore.layers.grad_accumulation import experts_accumulate
from npu_adapter.mcore.layers.token_permute import EXPERTS_PER_TOKEN
from npu_adapter.patching.in_call import bind, swapped
from npu_adapter.torch_compat import has_forward_hooks

Original = Callable[..., Any]


def init_all_to_all(original: Original, *args: Any, **kwargs: Any) -> None:
    """With the flag it keeps its sizes and orders on the device, for kernels that NPUs lack."""
    with swapped(bind(original, args, kwargs).arguments["config"], moe_permute_fusion=False):
        original(*args, **kwargs)


def copy_sizes_and_wait(
    original: Original, self: Any, point: str, *args: Any, **kwargs: Any
) -> Any:
    """What the permutation needs to know travels with the dispatcher's own sizes."""
    with swapped(self.config, moe_permute_fusion=False):
        if self.drop_and_pad or not point == self.cuda_dtoh_point == "before_permutation_1":
            return original(self, point, *args, **kwargs)
        self._maybe_update_cuda_sync_point(point)
        experts_per_token = self.routing_map.sum(1).to("cpu", non_blocking=True)
        result = original(self, point, *args, **kwargs)
    vars(self.routing_map)[EXPERTS_PER_TOKEN] = experts_per_token
    return result


def sort_gathered(
    _: Original, self: Any, hidden_states: Tensor, probs: Tensor
) -> tuple[Tensor, ...]:
    """The ``allgather`` dispatcher's ``dispatch_postprocess``, which selects by a mask upstream."""
    own = slice(self.local_expert_indices[0], self.local_expert_indices[-1] + 1)
    routes, probs = self.routing_map[:, own], probs[:, own]
    sizes = torch.cat([routes.sum(0), routes.sum(1)]).cpu()
    tokens_per_expert, experts_per_token = sizes.split([routes.shape[1], len(routes)])
    if _is_set(self, "last_expert_first"):
        routes, probs = routes.flip(1), probs.flip(1)
    vars(routes)[EXPERTS_PER_TOKEN] = experts_per_token
    rows, probs, index = token_dispatcher.permute(
        hidden_states, routes, probs, num_out_tokens=int(tokens_per_expert.sum())
    )[:3]
    self.hidden_shape_before_permute, self.routing_map = hidden_states.shape, None
    self.local_map, self.local_probs = routes, probs
    self.reversed_local_input_permutation_mapping = index
    return rows, tokens_per_expert, probs


def layer_preprocess(
    original: Original,
    self: Any,
    hidden_states: Tensor,
    probs: Tensor,
    routing_map: Tensor,
    *args: Any,
    **kwargs: Any,
) -> Any:
    """Where no rows come from other ranks, the first sort can be the only one."""
    dispatcher = self.token_dispatcher
    dispatcher.experts_renumbered = (
        type(dispatcher) is token_dispatcher.MoEAlltoAllTokenDispatcher
        and dispatcher.ep_size == dispatcher.tp_size == 1
        and _takes_last_expert_first(self)
    )
    if dispatcher.experts_renumbered:
        probs, routing_map = probs.flip(1), routing_map.flip(1)
    return original(self, hidden_states, probs, routing_map, *args, **kwargs)


def layer_experts(original: Original, self: Any, *args: Any, **kwargs: Any) -> Any:
    if not _takes_last_expert_first(self):
        return original(self, *args, **kwargs)
    with (
        swapped(self.token_dispatcher, last_expert_first=True),
        swapped(self.experts.linear_fc1, last_expert_first=True),
        swapped(self.experts.linear_fc2, last_expert_first=True),
    ):
        return original(self, *args, **kwargs)


def sort_received(original: Original, self: Any, *args: Any, **kwargs: Any) -> Any:
    order = self.sort_input_by_local_experts
    if _sort_reverses(self):
        order = order.view(self.num_local_experts, -1).flip(0).ravel()
    with swapped(self, sort_input_by_local_experts=order):
        rows, counts, *others = original(self, *args, **kwargs)
    return rows, counts.flip(0) if _is_set(self, "experts_renumbered") else counts, *others


def restore_received(original: Original, self: Any, *args: Any, **kwargs: Any) -> Any:
    if not _sort_reverses(self):
        return original(self, *args, **kwargs)
    order = self.restore_output_by_local_experts.view(-1, self.num_local_experts).flip(1).ravel()
    sizes = self.num_global_tokens_per_local_expert.flip(1)
    with swapped(
        self, restore_output_by_local_experts=order, num_global_tokens_per_local_expert=sizes
    ):
        return original(self, *args, **kwargs)


def _sort_reverses(dispatcher: Any) -> bool:
    """It also undoes the renumbering for a caller that runs the experts by itself."""
    return _is_set(dispatcher, "last_expert_first") != _is_set(dispatcher, "experts_renumbered")


def _is_set(dispatcher: Any, name: str) -> bool:
    return getattr(dispatcher, name, False)


def _takes_last_expert_first(layer: Any) -> bool:
    """Only if it saves launches, and no adapter or hook could split the rows by their counts."""
    from npu_adapter.mcore.layers import experts as ours

    dispatchers = (
        token_dispatcher.MoEAlltoAllTokenDispatcher,
        token_dispatcher.MoEAllGatherTokenDispatcher,
    )
    linears = ours.TEColumnParallelGroupedLinear, ours.TERowParallelGroupedLinear
    return (
        type(layer.token_dispatcher) in dispatchers
        and not _is_set(layer.token_dispatcher, "drop_and_pad")
        and _is_plain(layer.experts, experts.TEGroupedMLP)
        and all(
            _is_plain(linear, *linears)
            and not has_forward_hooks(linear)
            and linear.num_gemms > 1
            and not linear.use_bias
            and experts_accumulate(linear.config, [linear.weight0])
            and linear.weight0.dtype != linear.weight0.main_grad.dtype
            for linear in (layer.experts.linear_fc1, layer.experts.linear_fc2)
        )
    )


def _is_plain(module: Any, *classes: type) -> bool:
    return type(module) in classes and "forward" not in vars(module)
