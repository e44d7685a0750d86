"""Layers that fail in some layouts."""

from __future__ import annotations

import copy
from collections.abc import Callable
from typing import Any

import torch
from megatron.core import tensor_parallel
from torch import Tensor

from npu_adapter.patching.in_call import swapped

Original = Callable[..., Any]


def reduce(original: Original, input_: Tensor, *args: Any, **kwargs: Any) -> Tensor:
    """Megatron sums a contiguous copy, and returns what it was given."""
    return original(input_.contiguous(), *args, **kwargs)


def with_own_gates(original: Original, self: Any, *args: Any, **kwargs: Any) -> Any:
    """Ranks that share a key head each keep their own query heads, but the gates of all."""
    tensors = original(self, *args, **kwargs)
    sharing = self.world_size // self.config.num_query_groups
    if sharing <= 1 or len(tensors) != 4:
        return tensors
    *others, gate = tensors
    return *others, gate.chunk(sharing, 2)[self.pg_collection.tp.rank() % sharing]


def fused_down_projection(original: Original, self: Any, hidden_states: Tensor) -> Any:
    """Each rank has a share of both projections, which Megatron cuts at their whole widths."""
    config, group = self.config, self.tp_group
    if group.size() == 1:
        return original(self, hidden_states)
    key_width = config.kv_lora_rank + config.qk_pos_emb_head_dim
    if config.q_lora_rank % group.size() or key_width % group.size():
        raise ValueError(
            f"mla_down_proj_fusion cannot split the widths {config.q_lora_rank} and {key_width} "
            f"over {group.size()} tensor-parallel ranks. Turn it off."
        )
    share = copy.copy(config)
    share.q_lora_rank //= group.size()
    share.kv_lora_rank, share.qk_pos_emb_head_dim = key_width // group.size(), 0
    with swapped(self, config=share):
        query, key = original(self, hidden_states)
    query = tensor_parallel.gather_from_tensor_model_parallel_region(query, group)
    if config.sequence_parallel:
        query = tensor_parallel.scatter_to_sequence_parallel_region(query, group)
    return query, key


def add_in_fp32(original: Original, x_with_bias: Any, residual: Tensor, *args: Any) -> Tensor:
    """Megatron rounds an fp32 residual to the layer's type, as it should only under autocast."""
    x, bias = x_with_bias
    if x.dtype != residual.dtype == torch.float32 and not torch.is_autocast_enabled(x.device.type):
        x_with_bias = x.float(), None if bias is None else bias.float()
    return original(x_with_bias, residual, *args)


def send_residual_in_fp32(config: Any) -> None:
    if config.fp32_residual_connection and config.pipeline_dtype is not None:
        config.pipeline_dtype = torch.float32


class _NoLayer:
    layer_number = 1

    def __call__(self, hidden_states: Tensor, context: Tensor | None, **unused: Any) -> Any:
        return hidden_states, context


def recompute_in_chunks(original: Original, self: Any, *args: Any, **kwargs: Any) -> Any:
    """Megatron runs past the stage's last layer where the last chunk is not full.

    The backward pass asks for the layers again, so the block keeps the lookup that it is given.
    """
    layers, config = self.layers, self.config
    if config.recompute_method == "uniform" and len(layers) % config.recompute_num_layers:
        self._get_layer = _LayerOrNone(layers)
    return original(self, *args, **kwargs)


class _LayerOrNone:
    def __init__(self, layers: Any) -> None:
        self.layers = layers

    def __call__(self, index: int) -> Any:
        return self.layers[index] if index < len(self.layers) else _NoLayer()


def upcycle_each_chunk(original: Original, moe_model: Any, dense_model: Any) -> Any:
    """Megatron's call for several chunks has its arguments in an older order."""
    if len(moe_model) == 1:
        return original(moe_model, dense_model)
    pairs = enumerate(zip(moe_model, dense_model, strict=True))
    return {f"model{i}": original([moe], [dense])["model"] for i, (moe, dense) in pairs}
