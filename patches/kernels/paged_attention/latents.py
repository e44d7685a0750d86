"""Multi-head latent attention over a cache of latents (``cache_mla_latents``).

Megatron keeps a token's latent and its rotary key in one row, where the paged kernel needs two
caches. So the rows of the active requests are gathered.
"""

from __future__ import annotations

import sys
from typing import Any

import torch
from torch import Tensor, nn

from npu_adapter.mcore.te.norm import build_norm
from npu_adapter.ops.attention import Options
from npu_adapter.ops.paged_attention import Requests, gathered_attention, read_rows
from npu_adapter.patching import Original, swapped


def key_value_cache(original: Original, context: Any, *args: Any, **kwargs: Any) -> Any:
    """In a decode step MLA absorbs the up-projection in the query, and does not tell attention."""
    found = original(context, *args, **kwargs)
    if context.cache_mla_latent:
        found[0].queries_are_absorbed = context.is_decode_only()
    return found


def leave_compressed(original: Original, self: Any, kv_cached: Tensor) -> Any:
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


def prepare_for_absorption(original: Original, self: Any) -> None:
    """Upstream takes the up-projection apart with TransformerEngine, and only if it has a norm.

    It also renames the parts, so that a later load would miss them, and keeps views of a weight
    that may get other memory. Here the names stay, and each pass takes the views anew.
    """
    if not hasattr(self, "up_k_weight"):
        children = {n: m for n, m in self.named_modules(remove_duplicate=False) if n.isidentifier()}
        _take_apart(original, self)
        parts = {name: getattr(self, name) for name in ("kv_layernorm", "linear_kv_up_proj_linear")}
        for name in {*children, *parts} - {"linear_kv_up_proj"}:
            delattr(self, name)
        for name, child in children.items():
            self.add_module(name, child)
        vars(self).update(parts)
    linear, sizes = self.linear_kv_up_proj, [self.config.qk_head_dim, self.config.v_head_dim]
    weight = linear.weight.detach().unflatten(0, (-1, sum(sizes)))
    self.up_k_weight, self.up_v_weight = weight.split(sizes, 1)
    for name in ("weight", "bias"):
        if (parameter := getattr(linear, f"layer_norm_{name}", None)) is not None:
            setattr(self.kv_layernorm, name, parameter)


def _take_apart(original: Original, self: Any) -> None:
    from megatron.core.tensor_parallel import gather_from_sequence_parallel_region as gather

    def split(linear: Any, *_: Any) -> tuple[nn.Module, nn.Module]:
        norm = self.kv_layernorm
        if hasattr(linear, "layer_norm_weight"):
            norm = build_norm(self.config, self.config.kv_lora_rank, linear.eps)
        if self.config.sequence_parallel:
            # The up-projection would have gathered the sequence.
            norm.register_forward_hook(
                lambda _, __, latents: gather(latents, group=linear.tp_group)
            )
        return norm, linear

    with swapped(sys.modules[original.__module__], split_te_layernorm_column_parallel_linear=split):
        original(self)
