"""The NPU's kernels as a backend behind the hooks of Megatron's ``dsa_kernels``.

Not every hook is told which keys a query may see. So that is read once in each call of
`DSAttention`, where Megatron works it out for packing and context parallelism.
"""

from __future__ import annotations

import sys
from contextvars import ContextVar
from dataclasses import dataclass
from types import SimpleNamespace
from typing import Any

import torch
from megatron.core.transformer.experimental_attention_variant import dsa
from torch import Tensor

from npu_adapter.ops.dsa_kernels import Indexer, Run, Teacher, attend, indexer_loss, runs_of, select
from npu_adapter.ops.memo import derived
from npu_adapter.patches.kernels.dsa_kernels.layout import (
    by_position,
    by_token,
    causal,
    indexer_of,
    stays_with_megatron,
)
from npu_adapter.patches.kernels.dsa_kernels.narrow_heads import narrowed
from npu_adapter.patching import Original, holding, swapped


@dataclass
class _Call:
    """One call of `DSAttention`. Without `runs`, it is left to Megatron.

    Attributes:
        counted: The part of `runs` that the indexer's loss counts.
        starts: Each query's first key, in a pack.
    """

    attention: Any
    is_absorbed: bool
    runs: tuple[Run, ...] = ()
    counted: tuple[Run, ...] = ()
    starts: Tensor | None = None


_call: ContextVar[_Call] = ContextVar("sparse attention")


def forward(
    original: Original, self: Any, query: Tensor, key: Tensor, value: Any, *args: Any, **kwargs: Any
) -> Tensor:
    # Layers that share indices have no hook for the loss over all keys.
    loss = SimpleNamespace(apply=_select_with_loss, stock=dsa.FusedDSAIndexerLoss)
    shares = {"FusedDSAIndexerLoss": loss} if self.index_share else {}
    with holding(_call, _Call(self, value is None)), swapped(dsa, **shares):
        return original(self, query, key, value, *args, **kwargs)


def read_bounds(original: Original, **given: Any) -> Any:
    _, bounds, is_plain = result = original(**given)
    if (call := _call.get(None)) is None:
        return result
    config, packed = call.attention.config, given["packed_seq_params"]
    reason = None
    if bounds is None or bounds[2] is not None:
        reason = "the mask is not causal"
    elif getattr(config, "dsa_indexer_kpool", 1) > 1:
        reason = "the indexer pools its keys"
    if stays_with_megatron(config, reason):
        return result
    rows, keys, batch = given["sq"], given["skv"], given["b"]
    real = dsa.dsa_masking.extract_query_valid_rows_from_packed_seq_params(
        packed, b=batch, sq=rows, device=given["device"]
    )
    if is_plain and rows == keys and real is None:
        call.runs = call.counted = causal(rows, batch)
        return result

    def read() -> list[tuple[Run, ...]]:
        starts, ends = bounds[0].cpu(), bounds[1].cpu().clamp(max=keys)
        offsets = torch.arange(batch, device="cpu")[:, None] * keys
        starts, ends = (starts + offsets).flatten(), (ends + offsets).flatten()
        runs = runs_of(starts, ends)
        return [runs, runs if real is None else runs_of(starts, ends, real.cpu().flatten())]

    if packed is None or packed.qkv_format != "thd":
        call.runs, call.counted = read()
        return result
    # The layers of a micro-batch share one wait for the device.
    ends = dsa.dsa_layout.get_packed_qk_cu_seqlens(packed)[0]
    purpose = "sparse attention", rows, keys, batch, given["cp_size"], given["cp_rank"]
    also = [] if real is None else [packed.real_token_mask_q]
    call.runs, call.counted = derived(ends, purpose, read, also=also)
    call.starts = bounds[0]
    return result


def _is_served() -> bool:
    return bool((call := _call.get(None)) and call.runs)


def is_in_use(original: Original, config: Any) -> bool:
    return _is_served() or original(config)


def load(original: Original, config: Any) -> Any:
    return sys.modules[__name__] if _is_served() else original(config)


def run_fused_dsa_attention(
    *, query: Tensor, key: Tensor, value: Any, up_v_weight: Any, **given: Any
) -> tuple[Tensor, Tensor | None] | None:
    """The hook for a layer that has its indices to itself."""
    call = _call.get()
    if given["absorbed_mla"] and (value is not None or up_v_weight is None):
        return None  # Megatron says what is wrong.
    tensors = given["q_indexer"], given["k_indexer"], given["indexer_weights"]
    indexer = indexer_of(*tensors, given["use_relu"])
    indices = select(indexer, call.runs, given["indexer_topk"])
    values = given["config"].kv_lora_rank if value is None else by_token(value)
    operands = by_token(query), by_token(key), values
    output, lse = attend(*operands, indices, call.runs, given["softmax_scale"])
    loss = _loss(indexer, query, key, indices, lse) if given["loss_coeff"] else None
    if value is None:
        output = (output.transpose(0, 1) @ up_v_weight.mT).transpose(0, 1)
    return by_position(output, query.shape[1]).contiguous().flatten(2), loss


def run_fused_qk_topk(
    *, q: Tensor, k: Tensor, weights: Tensor, **given: Any
) -> tuple[Tensor, None]:
    indexer = indexer_of(q, k, weights, given["use_relu"])
    return _for_megatron(select(indexer, _call.get().runs, given["index_topk"]), q.shape[1]), None


def run_fused_absorbed_sparse_attention(
    query: Tensor, key: Tensor, indices: Tensor, scale: float, width: int, _: Any = None
) -> Tensor:
    call = _call.get()
    if call.starts is not None:
        indices = (indices - call.starts.int()[:, None]).clamp_(min=-1)
    operands = by_token(query), by_token(key), width, indices.flatten(0, 1)
    return by_position(attend(*operands, call.runs, scale)[0], query.shape[1])


def _select_with_loss(*args: Any) -> tuple[Tensor, Tensor]:
    if not _is_served():
        return dsa.FusedDSAIndexerLoss.stock.apply(*args)
    call, (q, weights, k, query, key, scale, count) = _call.get(), args[:7]
    config, lse = call.attention.config, None
    key = key[:, :, :1] if call.is_absorbed else key  # Megatron has expanded it.
    indexer = indexer_of(q, k, weights, config.dsa_indexer_scoring_relu)
    indices = select(indexer, call.runs, count)
    if config.dsa_indexer_use_sparse_loss:
        width = config.kv_lora_rank if call.is_absorbed else key.shape[-1]
        lse = attend(by_token(query), by_token(key), width, indices, call.runs, scale)[1]
    return _for_megatron(indices, q.shape[1]), _loss(indexer, query, key, indices, lse)


def _for_megatron(indices: Tensor, batch: int) -> Tensor:
    """Its indices count from the start of the pack."""
    indices, starts = indices.unflatten(0, (batch, -1)), _call.get().starts
    if starts is None:
        return indices
    return torch.where(indices < 0, indices, indices + starts.int()[:, None])


def _loss(indexer: Indexer, query: Tensor, key: Tensor, indices: Tensor, lse: Any) -> Tensor:
    call = _call.get()
    attention, config = call.attention, call.attention.config
    teacher = Teacher(
        by_token(query.detach()),
        by_token(key.detach()),
        attention.softmax_scale,
        is_shared=call.is_absorbed or key.shape[2] < query.shape[2],
        group=attention.pg_collection.tp,
    )
    if config.dsa_indexer_use_sparse_loss:
        teacher = teacher._replace(indices=indices, lse=lse)
    else:
        teacher = narrowed(teacher, query)
    rows = 1 if config.calculate_per_token_loss else sum(len(run.rows) for run in call.counted)
    factor = config.dsa_indexer_loss_coeff / max(rows, 1)
    return indexer_loss(indexer, teacher, call.counted) * factor
