"""Sparse attention up to Megatron 0.18, where each head has its own keys and values."""

from __future__ import annotations

from typing import Any

import torch
from megatron.core.transformer.enums import AttnMaskType
from megatron.core.transformer.experimental_attention_variant import dsa
from torch import Tensor

from npu_adapter.ops.dsa_kernels import Teacher, attend, indexer_loss, select
from npu_adapter.patches.kernels.dsa_kernels.layout import (
    by_position,
    by_token,
    causal,
    indexer_of,
    stays_with_megatron,
)
from npu_adapter.patching import Original, swapped


def forward(
    original: Original,
    self: Any,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Tensor | None,
    x: Tensor,
    qr: Tensor,
    attn_mask_type: Any = None,
    attention_bias: Tensor | None = None,
    packed_seq_params: Any = None,
) -> Tensor:
    config, scale = self.config, self.softmax_scale
    is_causal = attn_mask_type == AttnMaskType.causal and query.dim() == 4
    reason = None if is_causal and len(query) == len(key) else "the mask is not plain causality"
    if stays_with_megatron(config, reason):
        others = attention_mask, x, qr, attn_mask_type, attention_bias, packed_seq_params
        return original(self, query, key, value, *others)
    length, batch = query.shape[:2]
    runs = causal(length, batch)
    indexer = indexer_of(*_projections(self.indexer, x.detach(), qr.detach(), packed_seq_params))
    indices = select(indexer, runs, self.indexer.index_topk)
    query, key, value = map(by_token, (query, key, value))
    output, lse = attend(query, key, value, indices, runs, scale)
    output = by_position(output, batch).flatten(2).contiguous()
    if not (self.training and torch.is_grad_enabled()):
        return output
    teacher = Teacher(query.detach(), key.detach(), scale, group=self.indexer.pg_collection.tp)
    if config.dsa_indexer_use_sparse_loss:
        teacher = teacher._replace(indices=indices, lse=lse)
    coefficient = config.dsa_indexer_loss_coeff or 0.0
    # Without a loss the indexer still gets zeros, for which the reduction of gradients waits.
    loss = indexer_loss(indexer, teacher, runs if coefficient else ()) * (coefficient / len(query))
    if coefficient > 0:
        log = dsa.DSAIndexerLossLoggingHelper.save_loss_to_tracker
        log(loss=loss, layer_number=self.layer_number, num_layers=config.num_layers)
    return dsa.DSAIndexerLossAutoScaler.apply(output, loss)


def _projections(indexer: Any, x: Tensor, qr: Tensor, packed: Any) -> tuple[Tensor, Tensor, Tensor]:
    """The indexer's query, key and weights. 0.16 hands them only to its method for the scores."""
    if hasattr(indexer, "forward_before_topk"):
        return indexer.forward_before_topk(x, qr, packed)
    found = []

    def keep(query: Tensor, weights: Tensor, key: Tensor) -> Tensor:
        found.append((query, key, weights))
        return torch.empty(0, len(key), device="cpu")

    with swapped(indexer, _compute_index_scores=keep):
        indexer.forward_with_scores(x, qr, packed_seq_params=packed)
    return found[0]
