"""Multi-head latent attention over a cache of latents (``cache_mla_latents``).

Megatron keeps a token's latent and its rotary key in one row, where the paged kernel needs two
caches. So the rows of the active requests are gathered.
"""

from __future__ import annotations

import sys
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from npu_adapter.mcore.layers.norm import build_norm
from npu_adapter.ops.attention import Options
from npu_adapter.ops.paged_attention import Requests, gathered_attention, read_rows
from npu_adapter.patching.in_call import swapped


def key_value_cache(original: Callable[..., Any], context: Any, *args: Any, **kwargs: Any) -> Any:
    """In a decode step MLA absorbs the up-projection in the query, and does not tell attention."""
    found = original(context, *args, **kwargs)
    if context.cache_mla_latent:
        found[0].queries_are_absorbed = context.is_decode_only()
    return found


def leave_compressed(original: Callable[..., Any], self: Any, kv_cached: Tensor) -> Any:
    """Upstream would expand the whole cache, used or not, in each layer of each prefill step."""
    return kv_cached, None


def latent_attention(
    layer: Any, query: Tensor, cache: Any, requests: Requests, options: Options
) -> Tensor:
    rank = layer.config.kv_lora_rank

    def latents(slots: Tensor) -> tuple[Tensor, Tensor]:
        rows = read_rows(cache.flatten(0, 1), slots).unsqueeze(-2)
        return rows, rows[..., :rank]

    def expanded(slots: Tensor) -> tuple[Tensor, Tensor]:
        rows = read_rows(cache.flatten(0, 1), slots)
        key, value = (
            torch.einsum("...c,ndc->...nd", rows[..., :rank], weight)
            for weight in (layer.up_k_weight, layer.up_v_weight)
        )
        rotary = rows[..., None, rank:].expand(*key.shape[:-1], -1)
        return torch.cat([key, rotary], -1), value

    if cache.queries_are_absorbed:
        return gathered_attention(query, latents, rank, requests, options)
    return gathered_attention(query, expanded, layer.config.v_head_dim, requests, options)


def prepare_for_absorption(original: Callable[..., Any], self: Any) -> None:
    """Upstream takes the up-projection apart with TransformerEngine, and only if it has a norm."""

    def split(linear: Any, *_: Any) -> tuple[nn.Module, nn.Module]:
        norm = self.kv_layernorm
        if hasattr(linear, "layer_norm_weight"):
            norm = build_norm(self.config, self.config.kv_lora_rank, linear.eps)
            norm.weight = linear.layer_norm_weight
            if getattr(linear, "layer_norm_bias", None) is not None:
                norm.bias = linear.layer_norm_bias
        if self.config.sequence_parallel:
            # The up-projection would have gathered the sequence.
            norm.register_forward_hook(lambda _, __, latents: _gather(latents, linear.tp_group))
        return norm, linear

    with swapped(sys.modules[original.__module__], split_te_layernorm_column_parallel_linear=split):
        original(self)


def _gather(latents: Tensor, group: Any) -> Tensor:
    from megatron.core.tensor_parallel import gather_from_sequence_parallel_region

    return gather_from_sequence_parallel_region(latents, group=group)
