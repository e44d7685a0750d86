"""Attention in plain torch, for input outside the kernel's limits. It holds every score."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from npu_adapter.ops.attention.options import Options, outside_band, raise_largest_logits


def forward(
    query: Tensor, key: Tensor, value: Tensor, options: Options
) -> tuple[Tensor, Tensor, list[Tensor | None]]:
    """Return the output, the log-sum-exp, and what dropout kept in each sequence."""
    outputs, sums, kept = [], [], []
    for q, k, v in _sequences(options, [query], [key, value]):
        scores = _scores(q, k, options)
        if options.largest_logits is not None:
            raise_largest_logits(options.largest_logits, scores)
        logits = scores
        if options.sink is not None:
            sink = options.sink.to(scores.dtype).view(1, -1, 1, 1)
            logits = torch.cat([scores, sink.expand(*scores.shape[:-1], 1)], -1)
        lse = logits.logsumexp(-1, keepdim=True)
        weights = _weights(scores, lse)
        kept.append(torch.rand_like(weights) >= options.dropout if options.dropout else None)
        outputs.append(_mix(weights, kept[-1], v, options).to(query.dtype))
        sums.append(lse.squeeze(-1).permute(2, 0, 1))
    output, lse = torch.cat(outputs), torch.cat(sums)
    return (output.squeeze(1), lse.squeeze(1), kept) if options.packing else (output, lse, kept)


def backward(
    grad: Tensor,
    operands: Sequence[Tensor],
    output: Tensor,
    lse: Tensor,
    options: Options,
    kept: Sequence[Tensor | None],
) -> tuple[Tensor, ...]:
    """The gradients of one block, given the output and log-sum-exp over all blocks."""
    query, key, value = leaves = [operand.detach().requires_grad_() for operand in operands]
    # FlashAttention's name for each row's sum of output times gradient.
    delta = (grad.to(lse.dtype) * output.to(lse.dtype)).sum(-1, keepdim=True)
    with torch.enable_grad():
        total = lse.new_zeros(())
        sequences = _sequences(options, [query, grad, lse.unsqueeze(-1), delta], [key, value])
        for (q, dy, row_lse, row_delta, k, v), keep in zip(sequences, kept, strict=True):
            weights = _weights(_scores(q, k, options), row_lse.permute(1, 2, 0, 3))
            # The second term is what the softmax's denominator would contribute.
            total = total + (_mix(weights, keep, v, options) * dy).sum()
            total = total - (weights * row_delta.permute(1, 2, 0, 3)).sum()
        return torch.autograd.grad(total, leaves)


def _sequences(
    options: Options, by_query: list[Tensor], by_key: list[Tensor]
) -> Iterator[tuple[Tensor, ...]]:
    if options.packing is None:
        return iter([(*by_query, *by_key)])
    segments = options.packing.segments(len(by_query[0]), len(by_key[0]), options.causal)
    queries, keys = zip(*segments or [(0, 0)], strict=True)
    pieces = [tensor.unsqueeze(1).split(queries) for tensor in by_query]
    return zip(*pieces, *(tensor.unsqueeze(1).split(keys) for tensor in by_key), strict=True)


def _scores(query: Tensor, key: Tensor, options: Options) -> Tensor:
    """``[b, n, sq, sk]``, with the lowest finite number where a key is hidden."""
    wide = torch.promote_types(query.dtype, torch.float32)
    grouped = query.to(wide).unflatten(2, (key.shape[2], query.shape[2] // key.shape[2]))
    with torch.autocast(query.device.type, enabled=False):
        scores = torch.einsum("qbgrd,kbgd->bgrqk", grouped, key.to(wide))
    scores = scores.flatten(1, 2) * options.scale
    if options.softcap is not None:
        scores = options.softcap * torch.tanh(scores / options.softcap)
    if options.bias is not None:
        scores = scores + options.bias.to(wide)
    for hidden in (options.mask, outside_band(options, len(query), len(key), query.device)):
        if hidden is not None:
            scores = scores.masked_fill(hidden, torch.finfo(wide).min)
    return scores


def _weights(scores: Tensor, lse: Tensor) -> Tensor:
    # A query that sees no key gives zeros.
    return (scores - lse).exp().masked_fill(scores == torch.finfo(scores.dtype).min, 0)


def _mix(weights: Tensor, keep: Tensor | None, value: Tensor, options: Options) -> Tensor:
    if keep is not None:
        weights = weights * keep / (1 - options.dropout or 1)
    grouped = weights.unflatten(1, (value.shape[2], weights.shape[1] // value.shape[2]))
    with torch.autocast(value.device.type, enabled=False):
        return torch.einsum("bgrqk,kbgd->qbgrd", grouped, value.to(weights.dtype)).flatten(2, 3)
