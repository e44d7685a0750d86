"""Megatron's token dispatchers, with one wait for the host."""

from __future__ import annotations

from typing import Any

import torch
from megatron.core.transformer.moe import token_dispatcher
from torch import Tensor

from npu_adapter.patches.kernels.token_permute.logic import EXPERTS_PER_TOKEN
from npu_adapter.patching import Original, bind, swapped


def init_all_to_all(original: Original, *args: Any, **kwargs: Any) -> None:
    """With the flag it keeps its sizes and orders on the device, for kernels that NPUs lack."""
    with swapped(bind(original, args, kwargs).arguments["config"], moe_permute_fusion=False):
        original(*args, **kwargs)


def copy_sizes_and_wait(
    original: Original, self: Any, point: str, *args: Any, **kwargs: Any
) -> Any:
    """What the permutation needs to know travels with the dispatcher's own sizes."""
    if self.drop_and_pad or point != self.cuda_dtoh_point:
        return original(self, point, *args, **kwargs)
    with swapped(self.config, moe_permute_fusion=False):
        if point != "before_permutation_1":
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
    vars(routes)[EXPERTS_PER_TOKEN] = experts_per_token
    rows, probs, index = token_dispatcher.permute(
        hidden_states, routes, probs, num_out_tokens=int(tokens_per_expert.sum())
    )[:3]
    self.hidden_shape_before_permute, self.routing_map = hidden_states.shape, None
    self.local_map, self.local_probs = routes, probs
    self.reversed_local_input_permutation_mapping = index
    return rows, tokens_per_expert, probs
