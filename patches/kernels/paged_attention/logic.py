"""The methods of Megatron's ``Attention`` that call flash-attn and FlashMLA."""

from __future__ import annotations

from collections.abc import Callable
from itertools import pairwise
from typing import Any, TypeVar

import torch
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from npu_adapter.mcore.attention.dot_product import options_of
from npu_adapter.ops.attention import Options
from npu_adapter.ops.paged_attention import Requests, paged_attention, unpaged_attention
from npu_adapter.patches.kernels.paged_attention.latents import latent_attention
from npu_adapter.patches.kernels.paged_attention.positions import rotate_by_table
from npu_adapter.patching import Original, passed

T = TypeVar("T")

_steps: WeakIdKeyDictionary = WeakIdKeyDictionary()


def _once_a_step(lengths: Tensor, layer: Any, read: Callable[[], T]) -> T:
    """The kernels take lengths from the host, so the first layer of a step waits for them.

    Megatron hands all layers one tensor. It has no version counter, so a layer that comes with
    it again is taken to begin a new step.
    """
    known = _steps.get(lengths)
    if known is None or id(layer) in known[1]:
        known = _steps[lengths] = read(), set()
    known[1].add(id(layer))
    return known[0]


def _options(layer: Any, query: Tensor) -> Options:
    """What the layer computes without a cache. Upstream drops some of it in most releases."""
    core = layer.core_attention
    if hasattr(core, "scale_mask_softmax"):
        return options_of(core, query.device)
    # Not Megatron's class, so read as TransformerEngine's.
    scale = getattr(layer, "softmax_scale", None) or layer.config.softmax_scale
    return Options(
        scale=scale or query.shape[-1] ** -0.5,
        window=getattr(core, "window_size", None),
        sink=getattr(core, "softmax_offset", None),
        softcap=getattr(layer.config, "attn_logit_softcapping", None),
    )


def flash_decode_and_prefill(original: Original, self: Any, *args: Any, **kwargs: Any) -> Tensor:
    # It cannot be bound, since MLA leaves out is_decode_only from 0.16 to 0.19.
    call = passed(original, (self, *args), kwargs)
    query, keys, lengths = call["q"].squeeze(1), call["k"], call["seqlens_k"]

    def read() -> Requests:
        return _read_requests(call["cu_seqlens_q"], lengths, call["block_table"], keys.shape[1])

    requests, options = _once_a_step(lengths, self, read), _options(self, query)
    if getattr(self, "cache_mla_latents", False):
        return latent_attention(self, query, keys, requests, options).unsqueeze(1)
    return paged_attention(query, keys, call["v"], requests, options).unsqueeze(1)


def _read_requests(offsets: Tensor | None, lengths: Tensor, table: Tensor, size: int) -> Requests:
    if offsets is None:  # A decode step of 0.14 or 0.15.
        keys = lengths.tolist()
        queries = [min(length, 1) for length in keys]
    else:
        numbers = torch.cat([lengths, offsets.to(lengths.dtype)]).tolist()
        keys = numbers[: len(lengths)]
        queries = [end - start for start, end in pairwise(numbers[len(lengths) :])]
    # Megatron pads the batch with empty requests.
    rows = [row for row, count in enumerate(queries[: len(keys)]) if count]
    table = table[: len(rows)] if rows == list(range(len(rows))) else table[rows]
    return Requests([queries[row] for row in rows], [keys[row] for row in rows], table, size)


def allocate_memory(
    original: Callable[..., Tensor], self: Any, length: int, batch: int, *args: Any, **kwargs: Any
) -> Tensor:
    """For flash decoding, the same shape with each request's rows adjacent, as the kernel reads."""
    if self.config.flash_decode:
        return original(self, batch, length, *args, **kwargs).transpose(0, 1)
    return original(self, length, batch, *args, **kwargs)


def flash_decode(
    original: Original,
    self: Any,
    sequence_len_offset: Tensor,
    query_layer: Tensor,
    key_layer: Tensor,
    value_layer: Tensor,
    inference_key_memory: Tensor,
    inference_value_memory: Tensor,
    rotary_cos: Tensor | None,
    rotary_sin: Tensor | None,
    rotary_interleaved: bool = False,
) -> Tensor:
    # Megatron repeats one offset for the whole batch.
    start = _once_a_step(sequence_len_offset, self, lambda: int(sequence_len_offset[0]))
    end, batch = start + len(query_layer), query_layer.shape[1]
    keys, values = inference_key_memory[:, :batch], inference_value_memory[:, :batch]
    if end > len(keys):
        raise ValueError(
            f"The sequence has {end} tokens, but the cache holds {len(keys)}. "
            "Raise --inference-max-seq-length."
        )
    if rotary_cos is not None and rotary_sin is not None:
        tables = rotary_cos[start:end], rotary_sin[start:end], rotary_interleaved
        query_layer, key_layer = (rotate_by_table(x, *tables) for x in (query_layer, key_layer))
    keys[start:end], values[start:end] = key_layer, value_layer
    options = _options(self, query_layer)
    return unpaged_attention(query_layer, keys, values, end, options).transpose(0, 1)
