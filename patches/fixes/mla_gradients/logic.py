"""The gradients of multi-latent attention (MLA) under tensor parallelism."""

from __future__ import annotations

import functools
from typing import Any

import torch.distributed as dist
from megatron.core import parallel_state
from megatron.core.transformer import multi_latent_attention
from torch import Tensor

from npu_adapter.patching import Original, swapped


def get_query_key_value_tensors(original: Original, self: Any, *args: Any, **kwargs: Any) -> Any:
    """All heads share one positional key, so its gradient is a sum over the ranks' heads.

    Megatron takes that sum only where it gathers the key along the sequence.
    """
    if self.config.tensor_model_parallel_size == 1:
        return original(self, *args, **kwargs)
    gather, is_summed = multi_latent_attention.gather_from_sequence_parallel_region, False

    def watched(*args: Any, **kwargs: Any) -> Tensor:
        nonlocal is_summed
        is_summed = True
        return gather(*args, **kwargs)

    with swapped(multi_latent_attention, gather_from_sequence_parallel_region=watched):
        tensors = original(self, *args, **kwargs)
    if not is_summed and tensors[1].requires_grad:
        groups = getattr(self, "pg_collection", None) or getattr(self, "model_comm_pgs", None)
        group = groups.tp if groups else parallel_state.get_tensor_model_parallel_group()
        tensors[1].register_hook(functools.partial(_summed, self.config.qk_head_dim, group))
    return tensors


def _summed(start: int, group: dist.ProcessGroup, key_gradient: Tensor) -> Tensor:
    """Autograd is about to add up the heads, so the first one carries the total."""
    total = key_gradient[..., start:].sum(-2)
    dist.all_reduce(total, group=group)
    key_gradient = key_gradient.clone()
    key_gradient[..., start:].zero_()
    key_gradient[..., 0, start:].copy_(total)
    return key_gradient


def reduce_norm_gradients(
    original: Original, model: Any, config: Any, *args: Any, **kwargs: Any
) -> Any:
    """Megatron sums whatever is named ``q_layernorm``, taking it for a norm of each rank's heads.

    MLA's comes before the heads, and its gradient is whole unless the sequence is split.
    """
    if not getattr(config, "multi_latent_attention", False) or config.sequence_parallel:
        return original(model, config, *args, **kwargs)
    with swapped(config, qk_layernorm=False):
        return original(model, config, *args, **kwargs)
