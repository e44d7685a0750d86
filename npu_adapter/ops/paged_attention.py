"""Causal attention of each request's newest tokens over its keys in a cache. No autograd.

Requests with one new token run on ``npu_fused_infer_attention_score``, which reads the cache in
place. For a prompt, and outside that kernel's limits, the keys are gathered and go through
`npu_adapter.ops.attention`. The launches do not grow with the number of requests on either route.
"""

from __future__ import annotations

from collections.abc import Callable, Hashable, Sequence
from dataclasses import replace
from functools import cached_property
from itertools import accumulate, takewhile
from typing import Any

import torch
import torch_npu
from torch import Tensor

from npu_adapter.ops.attention import Options, Packing, attention
from npu_adapter.ops.fallback import falls_back, why_not_kernel_input
from npu_adapter.ops.guard import Guarded, rounded
from npu_adapter.ops.guard import attention as checks

_OPERATOR = "npu_fused_infer_attention_score"
_MOST_HEADS = 256
_MOST_HEADS_PER_KEY = 64
_WIDEST_HEAD = 512
_WIDEST_ROW = 65535
_LARGEST_BLOCK = 512
_MOST_KEYS = 262144
_MOST_REQUESTS = 65536
_ALIGNMENT = 16

#: Takes slots of a cache, of any shape, and returns their ``[..., g, d]`` keys and values.
Reader = Callable[[Tensor], tuple[Tensor, Tensor]]


class Requests:
    """The requests of one step. What is derived from them serves every layer.

    Attributes:
        query_lengths: The new tokens of each, which are its last ones.
        key_lengths: All its tokens.
        block_table: The ids of its blocks, in order. Those after its last token are ignored.
    """

    def __init__(
        self,
        query_lengths: Sequence[int],
        key_lengths: Sequence[int],
        block_table: Tensor,
        block_size: int,
    ) -> None:
        self.query_lengths, self.key_lengths = list(query_lengths), list(key_lengths)
        self.block_table, self.block_size = block_table, block_size
        self._last_slots: dict[int, tuple[Tensor, Tensor]] = {}

    @cached_property
    def parts(self) -> tuple[Requests, Requests]:
        """The leading requests that have one new token each, and the others."""
        n = len(list(takewhile(lambda length: length == 1, self.query_lengths)))
        queries, keys, table = self.query_lengths, self.key_lengths, self.block_table
        return (
            Requests(queries[:n], keys[:n], table[:n], self.block_size),
            Requests(queries[n:], keys[n:], table[n : len(keys)], self.block_size),
        )

    @cached_property
    def block_counts(self) -> list[int]:
        return [-(-length // self.block_size) for length in self.key_lengths]

    @cached_property
    def dense_table(self) -> Tensor:
        """With valid ids throughout, since the kernel checks none."""
        return self.block_table[:, : max(self.block_counts)].clamp(min=0).int().contiguous()

    @cached_property
    def packed_slots(self) -> Tensor:
        """Where each token lies in the cache, request after request."""
        lengths = torch.tensor(self.key_lengths, device="cpu")
        rows = torch.repeat_interleave(lengths)
        positions = torch.arange(len(rows), device="cpu") - (lengths.cumsum(0) - lengths)[rows]
        rows, positions = torch.stack([rows, positions]).to(self.block_table.device)
        return self._slots(rows, positions)

    def last_slots(self, count: int) -> tuple[Tensor, Tensor]:
        """``[count, b]`` slots of each request's last tokens, and the mask of those it lacks."""
        if count not in self._last_slots:
            device = self.block_table.device
            ends = torch.tensor(self.key_lengths, device=device)
            positions = torch.arange(-count, 0, device=device)[:, None] + ends
            # A masked slot repeats the first token: unwritten memory may hold NaN.
            slots = self._slots(torch.arange(len(ends), device=device), positions.clamp(min=0))
            self._last_slots[count] = slots, (positions < 0).t()[:, None, None].contiguous()
        return self._last_slots[count]

    def _slots(self, rows: Tensor, positions: Tensor) -> Tensor:
        table, size = self.dense_table, self.block_size
        entries = rows * table.shape[1] + positions // size
        return read_rows(table.flatten(), entries).long() * size + positions % size


def read_rows(rows: Tensor, slots: Tensor) -> Tensor:
    return rows.index_select(0, slots.flatten()).unflatten(0, slots.shape)


def paged_attention(
    query: Tensor, keys: Tensor, values: Tensor, requests: Requests, options: Options
) -> Tensor:
    """`query` is ``[t, n, d]``, and the caches are ``[blocks, block_size, g, d]``.

    Tokens after those of the last request are padding, and give zeros.
    """

    def read(slots: Tensor) -> tuple[Tensor, Tensor]:
        return read_rows(keys.flatten(0, 1), slots), read_rows(values.flatten(0, 1), slots)

    def decode(query: Tensor, part: Requests) -> Tensor:
        reason = _why_not(query, keys, values, part.key_lengths, options)
        if options.fused and not falls_back(_OPERATOR, reason or _why_not_blocks(keys, part)):
            blocks = {"block_table": part.dense_table, "block_size": part.block_size}
            output = _kernel(query, keys, values, part.key_lengths, options, **blocks)
            if output is not None:
                return output
        return _gathered_decode(query, read, part, options)

    return _in_parts(query, values.shape[-1], requests, decode, read, options)


def gathered_attention(
    query: Tensor, read: Reader, value_width: int, requests: Requests, options: Options
) -> Tensor:
    """`paged_attention` for a cache that holds something else than keys and values."""

    def decode(query: Tensor, part: Requests) -> Tensor:
        return _gathered_decode(query, read, part, options)

    return _in_parts(query, value_width, requests, decode, read, options)


def unpaged_attention(
    query: Tensor, keys: Tensor, values: Tensor, length: int, options: Options
) -> Tensor:
    """``[s, b, n, d]`` queries over the first `length` rows of ``[rows, b, g, d]`` caches.

    The kernel reads the caches in place if each request's rows are adjacent in memory.
    """
    if len(query) == 1 and options.fused:
        lengths = [length] * query.shape[1]
        if len(keys) > _MOST_KEYS:  # The limit is on the cache's rows, used or not.
            keys, values = keys[:length], values[:length]
        if not falls_back(_OPERATOR, _why_not(query[0], keys, values, lengths, options)):
            by_request = keys.transpose(0, 1), values.transpose(0, 1)
            if (output := _kernel(query[0], *by_request, lengths, options)) is not None:
                return output[None]
    return attention(query, keys[:length], values[:length], replace(options, causal=True))


def _in_parts(
    query: Tensor,
    value_width: int,
    requests: Requests,
    decode: Callable[[Tensor, Requests], Tensor],
    read: Reader,
    options: Options,
) -> Tensor:
    decoding, prompts = requests.parts
    first, end = len(decoding.query_lengths), sum(requests.query_lengths)
    outputs = [decode(query[:first], decoding)] if first else []
    if end > first:
        ends = (tuple(accumulate(n)) for n in (prompts.query_lengths, prompts.key_lengths))
        packed = replace(options, causal=True, packing=Packing(*ends))
        outputs.append(attention(query[first:end], *read(prompts.packed_slots), packed))
    if len(query) > end:
        outputs.append(query.new_zeros(len(query) - end, query.shape[1], value_width))
    return outputs[0] if len(outputs) == 1 else torch.cat(outputs)


def _keys_seen(lengths: list[int], options: Options) -> int:
    before = options.band[0]
    return max(lengths) if before is None else min(max(lengths), before + 1)


def _gathered_decode(query: Tensor, read: Reader, requests: Requests, options: Options) -> Tensor:
    slots, absent = requests.last_slots(_keys_seen(requests.key_lengths, options))
    masked = replace(options, causal=False, window=None, mask=absent)
    return attention(query[None], *read(slots), masked)[0]


def _launch(query: Tensor, keys: Tensor, values: Tensor, lengths: list[int], call: Any) -> Any:
    return torch_npu.npu_fused_infer_attention_score(
        query.flatten(1)[:, None].contiguous(),
        keys.flatten(2).contiguous(),
        values.flatten(2).contiguous(),
        actual_seq_lengths_kv=lengths,
        num_heads=query.shape[1],
        num_key_value_heads=keys.shape[2],
        input_layout="BSH",
        **call,
    )


def _kind(query: Tensor, keys: Tensor, values: Tensor, lengths: list[int], call: Any) -> Hashable:
    sizes = query.shape[1:], keys.shape[2], rounded(len(lengths)), rounded(max(lengths))
    return query.dtype, sizes, call.get("block_size"), call["softmax_lse_flag"]


_decode = Guarded(
    _OPERATOR,
    "paged_attention",
    _launch,
    lambda *_: None,
    _kind,
    checks.decode,
    spreads=slice(1),  # The unwritten part of a cache may hold NaN, which excuses nothing.
)


def _kernel(
    query: Tensor, keys: Tensor, values: Tensor, lengths: list[int], options: Options, **blocks: Any
) -> Tensor | None:
    """None if the kernel is wrong for such input."""
    call = {"scale": options.scale, "softmax_lse_flag": options.sink is not None, **blocks}
    if (results := _decode(query, keys, values, lengths, call)) is None:
        return None
    output, lse = results
    output = output.view(query.shape)
    if options.sink is None:
        return output
    # The share of the softmax that the sink leaves to the keys.
    share = torch.sigmoid(lse[..., 0] - options.sink.float()[:, None])
    return (output * share).to(query.dtype)


def _why_not(
    query: Tensor, keys: Tensor, values: Tensor, lengths: list[int], options: Options
) -> str | None:
    heads, groups, width = query.shape[1], *keys.shape[2:]
    if reason := why_not_kernel_input(query):
        return reason
    if query.dtype == torch.float32:
        return f"the input is {query.dtype}"
    if not query.dtype == keys.dtype == values.dtype:
        return "the query and the cache differ in dtype"
    if values.shape[-1] != width:
        return "keys and values differ in head size"
    if width % _ALIGNMENT or width > _WIDEST_HEAD:
        return f"the head size is no multiple of {_ALIGNMENT} up to {_WIDEST_HEAD}"
    if heads > min(_MOST_HEADS, _MOST_HEADS_PER_KEY * groups) or groups * width > _WIDEST_ROW:
        return "there are too many heads"
    if max(lengths) > _MOST_KEYS or len(lengths) > _MOST_REQUESTS:
        return f"there are more than {_MOST_KEYS} tokens or {_MOST_REQUESTS} requests"
    if options.softcap is not None:
        return "the logits are soft-capped"
    if _keys_seen(lengths, options) < max(lengths):
        return "a request is longer than the attention window"
    return None


def _why_not_blocks(cache: Tensor, requests: Requests) -> str | None:
    if requests.block_size % _ALIGNMENT or requests.block_size > _LARGEST_BLOCK:
        return f"the block size is no multiple of {_ALIGNMENT} up to {_LARGEST_BLOCK}"
    if sum(requests.block_counts) > len(cache):
        return "with shared prefixes, the requests name more blocks than the cache has"
    return None
