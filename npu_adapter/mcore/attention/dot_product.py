"""Megatron's ``DotProductAttention`` on the fused kernel, with TransformerEngine's features.

Two attributes of a module, or of a subclass, change what `forward` does:

``across_ranks``
    An `AttentionAcrossRanks`, which context parallelism sets.
``mask_type_decides``
    As in TransformerEngine, no mask changes the ``no_mask`` type or lifts causality.
"""

from __future__ import annotations

import contextlib
import copy
from itertools import pairwise
from typing import Any, Protocol

import torch
import torch.distributed as dist
from torch import Tensor

from npu_adapter.errors import UnsupportedError
from npu_adapter.mcore.attention.masks import with_mask
from npu_adapter.mcore.attention.stages import note_causal_call
from npu_adapter.mcore.layers.hooks import are_watched
from npu_adapter.ops.attention import Options, Packing, attention
from npu_adapter.ops.attention.options import check
from npu_adapter.ops.memo import derived
from npu_adapter.patching.in_call import Original, bind

_CAUSAL_TYPES = ("causal", "padding_causal", "causal_bottom_right")
_UNFUSED_BACKENDS = ("unfused", "local")


class AttentionAcrossRanks(Protocol):
    """Called in place of `npu_adapter.ops.attention.attention`."""

    def group_for(self, packed: Any) -> dist.ProcessGroup | None:
        """The ranks that share this micro-batch, or None if this one has all of it."""

    def __call__(
        self, query: Tensor, key: Tensor, value: Tensor, options: Options, group: dist.ProcessGroup
    ) -> Tensor:
        """The tensors and a mask's rows are this rank's. `options` describes whole sequences."""


def init(
    original: Original,
    self: Any,
    config: Any,
    *args: Any,
    k_channels: int | None = None,
    v_channels: int | None = None,
    num_splits: int | None = None,
    **kwargs: Any,
) -> None:
    # Head sizes are read from the operands, and num_splits tunes a CUDA kernel.
    accepted = copy.copy(config)
    accepted.context_parallel_size = 1
    accepted.kv_channels = k_channels or config.kv_channels
    if not hasattr(config, "window_attn_skip_freq"):
        accepted.window_size = None  # Refused before 0.15.
    original(self, accepted, *args, **kwargs)
    self.config = config
    given = bind(original, (self, config, *args), kwargs).arguments
    self.cp_comm_type = given.get("cp_comm_type")
    if not hasattr(self, "pg_collection"):
        self.pg_collection = given.get("pg_collection") or given.get("model_comm_pgs")


def forward(
    original: Original,
    self: Any,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Tensor | tuple[Tensor, Tensor] | None,
    attn_mask_type: Any = None,
    attention_bias: Tensor | None = None,
    packed_seq_params: Any = None,
    num_splits: int | None = None,
    bf16_backward: bool | None = None,  # A hint for FP8.
) -> Tensor:
    packing = packing_of(packed_seq_params)
    mask_type = (attn_mask_type or self.attn_mask_type).name
    across_ranks: AttentionAcrossRanks | None = getattr(self, "across_ranks", None)
    if across_ranks is None:
        _refuse_split_sequences(self.config, packed_seq_params)
    group = across_ranks.group_for(packed_seq_params) if across_ranks else None
    is_last_token = group is None and packing is None and len(query) == 1  # It has no future.
    causal = mask_type in _CAUSAL_TYPES and not is_last_token
    options = options_of(self, query.device, causal=causal, packing=packing, bias=attention_bias)
    decides = getattr(self, "mask_type_decides", False)
    options = with_mask(
        options, attention_mask, mask_type, (query, key), group, type_decides=decides
    )
    if causal:
        note_causal_call(attention_mask, options, group)
    # Hooks on the softmax or the dropout read the probabilities, which the kernel never holds.
    is_local = _backend(self.config) == "local" or (not decides and are_watched(self.children()))
    if is_local and across_ranks is None and _megatron_supports(self, query, value, options):
        check(query, key, value, options)
        return original(self, query, key, value, options.mask)
    with _dropout_generator(self.config, options):
        if across_ranks and group:
            output = across_ranks(query, key, value, options, group)
        else:
            output = attention(query, key, value, options)
    if are_watched([self]):
        output = output.clone()  # The kernel has saved it, and a hook may change it in place.
    return output if packing else output.flatten(2)


def adjust_key_value(
    original: Original, self: Any, inference_context: Any, *args: Any, **kwargs: Any
) -> Any:
    """Once the cache holds a token, Megatron asks for ``no_mask``: right for one new token only.

    Our causal attention aligns the last query with the last key, so it is right for any number.
    """
    from megatron.core.transformer.dot_product_attention import DotProductAttention

    result = original(self, inference_context, *args, **kwargs)
    context = inference_context or kwargs.get("inference_params")
    if (
        context is None
        or not context.is_static_batching()
        or "causal" not in self.attn_mask_type.name
        or not isinstance(self.core_attention, DotProductAttention)
    ):
        return result
    return (*result[:4], self.attn_mask_type, *result[5:])


def options_of(module: Any, device: torch.device, **of_this_call: Any) -> Options:
    softmax = module.scale_mask_softmax
    # Query-key layer scaling divides the scores by the layer's number, to keep them within fp16,
    # and multiplies them back in the softmax. The kernel's scores are fp32 throughout.
    layer_scale = softmax.scale or 1
    softcap = getattr(module, "softcap", None)
    window = getattr(softmax, "window_size", module.config.window_size)
    sink = getattr(module, "softmax_offset", None)
    return Options(
        scale=module.softmax_scale * layer_scale,
        window=window and (window[0], window[1]),
        dropout=module.attention_dropout.p if module.training else 0.0,
        sink=None if sink is None else sink.to(device),
        softcap=softcap and softcap * layer_scale,
        fused=_backend(module.config) not in _UNFUSED_BACKENDS,
        largest_logits=getattr(module, "current_max_attn_logits", None),
        **of_this_call,
    )


def _megatron_supports(module: Any, query: Tensor, value: Tensor, options: Options) -> bool:
    """Whether Megatron's own forward computes what `options` asks for."""
    if options.packing or options.documents or options.window or options.bias is not None:
        return False
    if options.largest_logits is not None:
        return False
    if query.shape[-1] != value.shape[-1] or query.dtype != value.dtype:
        return False
    if options.mask is None and module.attn_mask_type.name == "causal":
        return options.causal and len(query) == len(value)
    return not options.causal


def packing_of(params: Any) -> Packing | None:
    """Bring ``PackedSeqParams`` to the host: one copy, shared by all layers of a micro-batch."""
    if params is None or params.qkv_format == "sbhd":
        return None
    if params.qkv_format not in ("thd", None) or params.cu_seqlens_q is None:
        raise ValueError(
            f"Packed sequences need qkv_format='thd' (not {params.qkv_format!r}) and cu_seqlens_q."
        )
    query = params.cu_seqlens_q
    key = query if params.cu_seqlens_kv is None else params.cu_seqlens_kv
    query_padded = query if params.cu_seqlens_q_padded is None else params.cu_seqlens_q_padded
    key_padded = params.cu_seqlens_kv_padded
    if key_padded is None:
        key_padded = query_padded if key is query else key
    offsets = (query_padded, key_padded, query, key)
    limits = params.max_seqlen_q, params.max_seqlen_kv
    purpose = "packing", *(None if isinstance(limit, Tensor) else limit for limit in limits)
    return derived(query, purpose, lambda: _read_offsets(offsets, limits), also=offsets)


def _read_offsets(offsets: tuple[Tensor, ...], limits: tuple[Any, Any]) -> Packing:
    shapes = [list(tensor.shape) for tensor in offsets]
    if len(shapes[0]) != 1 or shapes.count(shapes[0]) != 4 or offsets[0].is_floating_point():
        raise ValueError(
            f"cu_seqlens must be integer vectors of one length, not of shapes {shapes}."
        )
    # The limits may be on the device too, and then travel in the same copy.
    on_device = [
        limit.reshape(1).expand(shapes[0]) for limit in limits if isinstance(limit, Tensor)
    ]
    rows = torch.stack([tensor.to(offsets[0]) for tensor in (*offsets, *on_device)]).tolist()
    rows, copied = rows[:4], iter(rows[4:])
    if any(row[:1] != [0] for row in rows):
        raise ValueError(f"cu_seqlens must start at 0, but they are {rows[2]} and {rows[3]}.")
    for name, limit, real in zip(("q", "kv"), limits, rows[2:], strict=True):
        _check_limit(name, next(copied)[0] if isinstance(limit, Tensor) else limit, real)
    query_lengths, key_lengths = (
        None if real == padded else tuple(end - start for start, end in pairwise(real))
        for padded, real in zip(rows[:2], rows[2:], strict=True)
    )
    return Packing(tuple(rows[0][1:]), tuple(rows[1][1:]), query_lengths, key_lengths)


def _check_limit(side: str, limit: int | None, offsets: list[int]) -> None:
    """Megatron makes that many rotary angles, so later tokens would get wrong ones."""
    longest = max((end - start for start, end in pairwise(offsets)), default=0)
    if limit is not None and limit < longest:
        raise ValueError(
            f"max_seqlen_{side} is {limit}, but cu_seqlens_{side} has a sequence of {longest} "
            "tokens. Set it to the length of the longest sequence, before any cut for context "
            "parallelism."
        )


def _backend(config: Any) -> str:
    backend = getattr(config, "attention_backend", None)
    return getattr(backend, "name", str(backend))


def _dropout_generator(config: Any, options: Options) -> contextlib.AbstractContextManager[Any]:
    """Ranks hold different heads, so they must draw different masks."""
    if not options.dropout or config.sequence_parallel:
        return contextlib.nullcontext()
    from megatron.core.tensor_parallel import get_cuda_rng_tracker

    return get_cuda_rng_tracker().fork()


def _refuse_split_sequences(config: Any, packed_seq_params: Any) -> None:
    size = getattr(packed_seq_params, "local_cp_size", None) or config.context_parallel_size
    if size > 1:
        raise UnsupportedError(
            f"The sequence is split over {size} ranks, but this layer was built without context "
            "parallelism. Set context_parallel_size before the model is built, and leave "
            "context_parallel out of NPU_ADAPTER_DISABLE."
        )
