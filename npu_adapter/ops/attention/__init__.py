"""Attention on ``npu_fusion_attention``, for ``[s, b, n, d]`` and packed ``[t, n, d]`` input.

Keys and values may have fewer heads than the query, and values a smaller head size. Results have
the query's dtype.
"""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable
from dataclasses import replace
from itertools import accumulate, starmap
from typing import Any, NamedTuple

import torch
import torch_npu
from torch import Tensor
from torch.nn import functional

from npu_adapter.ops import chips
from npu_adapter.ops.attention import kernel, plain
from npu_adapter.ops.attention.kernel import BAND, CAUSAL, MASK, MASK_WITH_HINT, Call, Segments
from npu_adapter.ops.attention.merge import Partial
from npu_adapter.ops.attention.options import (
    Options,
    Packing,
    check,
    outside_band,
    raise_largest_logits,
)
from npu_adapter.ops.device_cache import device_cache
from npu_adapter.ops.fallback import falls_back, why_not_kernel_input
from npu_adapter.ops.memo import derived
from npu_adapter.settings import disabled_operators

__all__ = [
    "Block",
    "Options",
    "Packing",
    "attention",
    "block_backward",
    "block_forward",
    "partial_forward",
    "runs_fused",
]

_OPERATOR = "npu_fusion_attention"
_MOST_HEADS = 256
_WIDEST_HEAD = 768
_MOST_TOKENS = 1024 * 1024
_MOST_SEQUENCES = 1024
_MOST_SAMPLES = 2 * 1024 * 1024
_UNLIMITED = 2**31 - 1
_ALLOW_EMPTY_ROWS = 2  # A value of inner_precise.


class Block(NamedTuple):
    """Attention over one block of keys.

    Attributes:
        output: Normalised over this block alone.
        lse: The log-sum-exp of the scaled scores, in fp32, shaped as ``output[..., 0]``.
        replay: Lets `block_backward` take the same route and drop the same probabilities.
    """

    output: Tensor
    lse: Tensor
    replay: Any


def attention(query: Tensor, key: Tensor, value: Tensor, options: Options) -> Tensor:
    """Return ``[s, b, n, dv]``, or ``[t, n, dv]`` for packed input. Differentiable."""
    if documents := options.documents:
        length, batch = query.shape[:2]
        samples = enumerate(documents * (batch // len(documents)))
        ends = tuple(index * length + end for index, sample in samples for end in sample)
        packed = replace(options, documents=None, packing=Packing(ends, ends))
        return end_to_end(lambda q, k, v: attention(q, k, v, packed), query, key, value)
    segments = _checked_segments(query, key, value, options)
    if len(segments) > _MOST_SEQUENCES:
        return _in_several_calls(query, key, value, options, segments)
    operands = _same_dtype(query, key, value)
    if _takes_plain_route(*operands, options, segments):
        return plain.forward(query, key, value, options)[0]
    if options.packing and options.sink is not None and value.shape[-1] < query.shape[-1]:
        # The backward of packed sequences with a sink takes one head size.
        wide = functional.pad(value, (0, query.shape[-1] - value.shape[-1]))
        return attention(query, key, wide, options)[..., : value.shape[-1]].contiguous()
    call = Call(options, segments, _arguments(operands[0], operands[1], options, segments))
    dense = map(Tensor.contiguous, operands)
    output, highest = kernel.Attention.apply(*dense, call.arguments.get("sink"), call)
    if options.largest_logits is not None:
        _record_largest_logits(highest, query, call)
    output = output.view(*query.shape[:-1], -1)
    return output if output.dtype == query.dtype else output.to(query.dtype)


def end_to_end(packed_attention: Callable[..., Tensor], *operands: Tensor) -> Tensor:
    """Run attention for ``[t, n, d]`` on ``[s, b, n, d]``, with one sample after the other."""
    output = packed_attention(*(tensor.transpose(0, 1).flatten(0, 1) for tensor in operands))
    return output.unflatten(0, (operands[0].shape[1], -1)).transpose(0, 1).contiguous()


def block_forward(query: Tensor, key: Tensor, value: Tensor, options: Options) -> Block:
    """Attention over a block of keys, without autograd. Every query must see one of them."""
    partial, replay = partial_forward(query, key, value, options)
    return Block(partial.output, partial.lse(), replay)


@torch.no_grad()
def partial_forward(
    query: Tensor, key: Tensor, value: Tensor, options: Options
) -> tuple[Partial, Any]:
    """The same with its replay, as `merge.merge` takes it: one step of ring attention."""
    if options.sink is not None or options.bias is not None:
        raise ValueError("Attention over a block of keys takes no sink and no bias.")
    segments = _checked_segments(query, key, value, options)
    operands = _same_dtype(query, key, value)
    if _takes_plain_route(*operands, options, segments):
        output, lse, replay = plain.forward(query, key, value, options)
        call = Call(options, segments, {})
        return Partial(output, *call.statistics(lse), call), replay
    call = Call(options, segments, _arguments(operands[0], operands[1], options, segments))
    output, highest, total, replay = kernel.forward(*(t.contiguous() for t in operands), call)
    _record_largest_logits(highest if isinstance(replay, dict) else None, query, call)
    output = output.view(*query.shape[:-1], -1).to(query.dtype)
    return Partial(output, highest, total, call), replay


@torch.no_grad()
def block_backward(
    grad: Tensor,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    output: Tensor,
    lse: Tensor,
    options: Options,
    replay: Any,
) -> tuple[Tensor, ...]:
    """Return this block's share of the gradients of query, key and value.

    `grad`, `output` and `lse` are those of the attention over all blocks. `options` and `replay`
    are those of this block's `block_forward`.
    """
    originals = (query, key, value)
    if not isinstance(replay, dict):
        return plain.backward(grad, originals, output, lse, options, replay)
    segments = _checked_segments(query, key, value, options)
    operands = _same_dtype(*originals)
    arguments = _arguments(operands[0], operands[1], options, segments)
    call = Call(options, segments, arguments, replay, is_block=True)
    grads = kernel.backward(
        *(operand.contiguous() for operand in operands),
        *(kernel.fold(tensor.to(operands[0].dtype).contiguous()) for tensor in (grad, output)),
        *call.statistics(lse),
        call,
    )
    return tuple(grads[i].to(like.dtype) for i, like in enumerate(originals))


def runs_fused(query: Tensor, key: Tensor, value: Tensor) -> bool:
    """Whether one sequence, causal or under a mask, would run on the kernel."""
    segments = [(len(query), len(key))]
    reason = why_not_kernel_input(query) or _why_not_sizes(query, key, value, segments)
    return reason is None and _OPERATOR not in disabled_operators


def _record_largest_logits(highest: Tensor | None, query: Tensor, call: Call) -> None:
    if highest is not None and (largest := call.options.largest_logits) is not None:
        raise_largest_logits(largest, call.by_query(highest[..., 0], query).flatten(0, -2))


def _checked_segments(query: Tensor, key: Tensor, value: Tensor, options: Options) -> Segments:
    check(query, key, value, options)
    if options.packing:
        return _segments(options.packing, len(query), len(key), options.causal)
    return [(len(query), len(key))]


_segments = functools.lru_cache(maxsize=64)(Packing.segments)


def _same_dtype(query: Tensor, key: Tensor, value: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    if query.dtype == key.dtype == value.dtype:
        return query, key, value
    widest = torch.promote_types(query.dtype, torch.promote_types(key.dtype, value.dtype))
    return query.to(widest), key.to(widest), value.to(widest)


def _in_several_calls(
    query: Tensor, key: Tensor, value: Tensor, options: Options, segments: Segments
) -> Tensor:
    groups = [segments[i : i + _MOST_SEQUENCES] for i in range(0, len(segments), _MOST_SEQUENCES)]
    packings = [Packing(*_ends(group)) for group in groups]
    queries = query.split([packing.query_ends[-1] for packing in packings])
    keys, values = (t.split([packing.key_ends[-1] for packing in packings]) for t in (key, value))
    calls = zip(queries, keys, values, packings, strict=True)
    return torch.cat([attention(q, k, v, replace(options, packing=p)) for q, k, v, p in calls])


def _ends(segments: Segments) -> tuple[tuple[int, ...], tuple[int, ...]]:
    return tuple(accumulate(q for q, _ in segments)), tuple(accumulate(k for _, k in segments))


def _takes_plain_route(
    query: Tensor, key: Tensor, value: Tensor, options: Options, segments: Segments
) -> bool:
    if not options.fused:
        return True
    reason = why_not_kernel_input(query) or _why_not_sizes(query, key, value, segments)
    return falls_back(_OPERATOR, reason or _why_not_options(query, options, segments))


def _why_not_sizes(query: Tensor, key: Tensor, value: Tensor, segments: Segments) -> str | None:
    heads, width, value_width = *query.shape[-2:], value.shape[-1]
    if not query.numel() or not value.numel() or not all(map(all, segments)):
        return "a sequence has no queries or no keys"
    if heads > _MOST_HEADS:
        return f"there are more than {_MOST_HEADS} heads"
    if width > _WIDEST_HEAD:
        return f"the head size is above {_WIDEST_HEAD}"
    if value_width > width:
        return "the value's head size is above the query's"
    if query.dtype == torch.float32 and (width % 4 or value_width % 4):
        return "the head size is no multiple of 4 in float32"  # torch_npu's own SDPA avoids it.
    if max(len(query), len(key)) > _MOST_TOKENS:
        return f"there are more than {_MOST_TOKENS} tokens in a row"
    if query.dim() == 4 and query.shape[1] > _MOST_SAMPLES:
        return f"there are more than {_MOST_SAMPLES} samples"
    if len(segments) > _MOST_SEQUENCES:
        return f"more than {_MOST_SEQUENCES} sequences are packed into one block"
    return None


def _why_not_options(query: Tensor, options: Options, segments: Segments) -> str | None:
    after = options.band[1]
    if options.softcap is not None:
        return "the logits are soft-capped"
    if options.sink is not None and options.largest_logits is not None:
        return "the largest logits are asked for beside a sink"
    if (
        options.sink is not None
        and query.dtype == torch.float32
        and torch_npu.npu.get_soc_version() in chips.A5
    ):
        return "there is a sink in float32, on an A5"
    if options.dropout == 1:
        return "dropout is 1"
    if options.bias is not None and options.bias.requires_grad and torch.is_grad_enabled():
        return "the attention bias is trained"
    if options.bias is not None and not options.scale:
        return "there is a bias and the scale is 0"
    if options.packing and options.band == (0, 0):
        return "the window of packed sequences is one token"  # The kernel's backward refuses it.
    if after is not None and max(starmap(operator.sub, segments), default=0) > after:
        return "causality or the window leaves some queries without a key"
    return None


def _arguments(query: Tensor, key: Tensor, options: Options, segments: Segments) -> dict[str, Any]:
    """The keywords that the kernel and its backward have in common."""
    arguments = {
        "head_num": query.shape[-2],
        "input_layout": "TND" if options.packing else "SBH",
        "keep_prob": 1 - options.dropout,
        **_mask_arguments(query, key, options),
    }
    if options.packing:
        arguments["actual_seq_qlen"], arguments["actual_seq_kvlen"] = _ends(segments)
    if options.bias is not None:
        # The kernel adds its bias before it scales.
        bias = (options.bias.float() / options.scale).to(query.dtype)
        batch = len(bias) if bias.dim() == 4 else 1
        arguments["pse"] = bias.expand(batch, query.shape[2], len(query), len(key)).contiguous()
    if options.sink is not None:
        arguments["sink"] = options.sink.float()
    return arguments


def _mask_arguments(query: Tensor, key: Tensor, options: Options) -> dict[str, Any]:
    before, after = options.band
    limits = {
        "pre_tockens": _UNLIMITED if before is None else before,
        "next_tockens": _UNLIMITED if after is None else after,
    }
    banded = before is not None or after is not None
    if options.mask is not None:
        # The hint lets the kernel skip blocks. It counts from the top left.
        hint = banded and len(query) == len(key)
        return {
            "atten_mask": _full_mask(options.mask, query, len(key), options),
            "sparse_mode": MASK_WITH_HINT if hint else MASK,
            "inner_precise": _ALLOW_EMPTY_ROWS,
            **(limits if hint else {}),
        }
    if not banded:
        return {}
    if (before, after) == (None, 0):
        return {"atten_mask": _compressed_mask(query), "sparse_mode": CAUSAL}
    limits = {name: min(limit, max(len(query), len(key))) for name, limit in limits.items()}
    return {"atten_mask": _compressed_mask(query), "sparse_mode": BAND, **limits}


def _full_mask(mask: Tensor, query: Tensor, keys: int, options: Options) -> Tensor:
    """The kernel broadcasts over neither queries nor, when heads differ, the batch."""
    queries, batch = query.shape[:2]
    leading = () if mask.dim() == 2 else (batch if mask.shape[1] > 1 else len(mask), mask.shape[1])
    shape = (*leading, queries, keys)
    if options.band == (None, None) and mask.shape == shape and mask.is_contiguous():
        return mask

    def build() -> Tensor:
        band = outside_band(options, queries, keys, mask.device)
        full = torch.empty(shape, dtype=torch.bool, device=mask.device)
        return full.copy_(mask) if band is None else full.copy_(mask).logical_or_(band)

    return derived(mask, ("attention mask", shape, options.band), build)


def _compressed_mask(query: Tensor) -> Tensor:
    """What the kernel wants for causal and banded attention, whatever the sequence length."""
    # A mask made while tracing with fake tensors must not outlive the trace.
    return (_kept_triangle if type(query) is Tensor else _triangle)(query.device)


def _triangle(device: torch.device) -> Tensor:
    with torch.inference_mode(False):
        return torch.ones(2048, 2048, dtype=torch.bool, device=device).triu(1)


_kept_triangle = device_cache(maxsize=None)(_triangle)
