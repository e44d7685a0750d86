"""References for attention: some rows against all keys, and some keys against all rows.

They start from the kernel's own softmax statistics, which are right if each row then sums to 1.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import accumulate, pairwise
from typing import Any

import torch
import torch_npu
from torch import Tensor

from npu_adapter.ops.guard.limits import Comparison, Sum, subnormal_step, tolerance
from npu_adapter.ops.guard.samples import Runs, notable, parts, runs, take

# Hoeffding: dropout moves a sum by more than this many roots of its squares once in 1e13 times.
_DEVIATIONS = 4
# A row has at most one such probability.
_DOMINANT = 0.75


@dataclass
class _Group:
    """One sequence and one key head. Keys are ``[sk, d]``, and all else ``[heads, sq, ...]``."""

    query: Tensor
    key: Tensor
    value: Tensor
    scale: float
    band: tuple[int | None, int | None] = (None, None)
    mask: Tensor | None = None
    bias: Tensor | None = None

    def key_parts(self) -> list[Runs]:
        widest = max(32 * len(self.query), self.key.shape[1])
        return [[part] for part in parts(len(self.key), widest)]

    def row_parts(self) -> list[Runs]:
        heads, length, width = self.query.shape
        return [[part] for part in parts(length, heads * max(32, width))]

    def scores(self, rows: Runs, keys: Runs) -> tuple[Tensor, Tensor]:
        """With -inf where a key is hidden; and the size of their terms."""
        q, k = take(self.query, 1, rows).float(), take(self.key, 0, keys).float().mT
        scores = q @ k
        if self.bias is not None:
            scores += take(take(self.bias, 1, rows), 2, keys)
        scores *= self.scale
        if self.mask is not None:
            scores.masked_fill_(take(take(self.mask, 1, rows), 2, keys), -torch.inf)
        if self.band != (None, None):
            length = self.query.shape[1]
            places = torch.arange(max(length, len(self.key)), dtype=torch.float32, device=q.device)
            own = take(places, 0, rows) + (len(self.key) - length)
            ahead = take(places, 0, keys) - own[:, None]
            before, after = (torch.inf if side is None else side for side in self.band)
            scores.masked_fill_((ahead < -before) | (ahead > after), -torch.inf)
        return scores, q.abs() @ k.abs() * abs(self.scale)

    def weights(self, rows: Runs, keys: Runs, highest: Tensor, total: Tensor) -> tuple[Tensor, ...]:
        """The probabilities, the size of their error as a rounding, the scores, and their error."""
        scores, size = self.scores(rows, keys)
        highest, total = take(highest, 1, rows), take(total, 1, rows)
        is_coarse = self.query.dtype == torch.float32 and torch_npu.npu.matmul.allow_hf32
        error = (size + highest.abs().nan_to_num()) * (2**-9 if is_coarse else 2**-19)
        exponents = scores - highest
        rough = (exponents + error).exp() / total * (1 + error / tolerance(self.query.dtype))
        return exponents.exp() / total, rough, scores, error


class _Place:
    """Cuts a `_Group` out of tensors that are ``[s, b, n, d]``, or ``[t, n, d]`` if packed."""

    def __init__(self, call: Any, query: Tensor, key: Tensor, sequence: int, group: int) -> None:
        self.call, self.query, self.sequence, self.group = call, query, sequence, group
        each = query.shape[-2] // key.shape[-2]
        self.heads = slice(group * each, (group + 1) * each)
        self.rows, self.keys = (
            slice(*[0, *accumulate(lengths)][sequence : sequence + 2])
            if query.dim() == 3
            else (slice(None), sequence)
            for lengths in zip(*call.segments, strict=True)
        )

    def by_query(self, tensor: Tensor) -> Tensor:
        if tensor.dim() < self.query.dim():
            tensor = tensor.unflatten(-1, (self.query.shape[-2], -1))
        return tensor[self.rows][:, self.heads].transpose(0, 1)

    def by_key(self, tensor: Tensor) -> Tensor:
        return tensor[self.keys][:, self.group]

    def statistic(self, stored: Tensor) -> Tensor:
        """The kernel writes one ``[n, s, 8]`` block for each sequence."""
        block = stored[self.rows] if self.query.dim() == 3 else stored[self.sequence]
        return block.view(self.query.shape[-2], -1, stored.shape[-1])[self.heads, :, :1]

    def of_scores(self, tensor: Tensor | None) -> Tensor | None:
        if tensor is None:
            return None
        return tensor.expand(*self.query.shape[1:3], -1, -1)[self.sequence, self.heads]

    def cut(self, key: Tensor, value: Tensor) -> _Group:
        options, extras = self.call.options, (self.call.mask, self.call.arguments.get("pse"))
        operands = self.by_query(self.query), self.by_key(key), self.by_key(value)
        return _Group(*operands, options.scale, options.band, *map(self.of_scores, extras))


def _chosen(lengths: Sequence[int], groups: int) -> list[tuple[int, int]]:
    """Pairs of a sequence and a key head. Between them they reach both ends of each."""
    first, *others = notable(lengths)
    return sorted({(first, 0), *((sequence, groups - 1) for sequence in others or [first])})


def _places(call: Any, query: Tensor, key: Tensor) -> list[_Place]:
    lengths = [q for q, _ in call.segments] if query.dim() == 3 else [1] * query.shape[1]
    return [_Place(call, query, key, *pair) for pair in _chosen(lengths, key.shape[-2])]


def forward(
    results: Any, query: Tensor, key: Tensor, value: Tensor, call: Any
) -> Iterator[Comparison]:
    sink = call.arguments.get("sink")
    for place in _places(call, query, key):
        yield from _output(
            place.cut(key, value),
            place.by_query(results[0]),
            *map(place.statistic, results[1:3]),
            sink=None if sink is None else sink[place.heads, None, None],
            keep=1 - call.options.dropout,
            needs_highest=call.options.largest_logits is not None,
        )


def _output(
    group: _Group,
    output: Tensor,
    highest: Tensor,
    total: Tensor,
    *,
    sink: Tensor | None = None,
    keep: float = 1,
    needs_highest: bool = False,
) -> Iterator[Comparison]:
    rows, dtype = runs(output.shape[1]), output.dtype
    mixed, others, summaries = Sum(dtype), Sum(dtype), []
    for keys in group.key_parts():
        weights, rough, scores, error = group.weights(rows, keys, highest, total)
        values = take(group.value, 0, keys)
        mixed.add_product(weights, values, rough)
        if keep < 1:
            others.add_product(weights.masked_fill(weights > _DOMINANT, 0), values)
        summaries.append(torch.stack([weights.sum(-1), error.amax(-1), scores.amax(-1)]))
    summary = torch.stack(summaries).unsqueeze(-1)
    mass, (error, peak) = summary[:, 0].sum(0), summary[:, 1:].amax(0)
    highest, total, found = (take(t, 1, rows) for t in (highest, total, output))
    if sink is not None:
        mass = mass + (sink - highest).exp() / total
    # What a query without keys gets is not specified.
    unspecified = torch.where(peak > -torch.inf, 0.0, torch.inf)
    slack = error.expm1() + unspecified
    # A kernel may sum the probabilities after it has rounded them.
    yield Comparison("the softmax's sums", mass, torch.ones_like(mass), slack, dtype)
    if needs_highest:
        yield Comparison("the largest logits", highest, peak, slack + tolerance(dtype), dtype, True)
    wanted, slack = mixed.value, mixed.slack(repeats=True) / keep + unspecified
    if keep < 1:
        # The mask is not known. A dominant key is either kept or dropped, and the others average.
        slack = slack + others.root_of_squares * (_DEVIATIONS / keep)
        kept = others.value + (wanted - others.value) / keep
        limit = slack + kept.abs() * tolerance(dtype) + 4 * subnormal_step(dtype)
        is_kept = ((found - kept).abs() <= limit).all(-1, keepdim=True)
        wanted = torch.where(is_kept | ~kept.isfinite(), kept, others.value)
    yield Comparison("the output", found, wanted, slack)


def backward(results: Any, *args: Any) -> Iterator[Comparison]:
    query, key, value, grad, output, highest, total, call = args
    for place in _places(call, query, key):
        group = place.cut(key, value)
        found = place.by_query(results[0]), place.by_key(results[1]), place.by_key(results[2])
        dy, y = place.by_query(grad), place.by_query(output)
        if call.options.dropout:
            yield from _identities(group, found, dy, None if call.is_block else y)
        else:
            yield from _gradients(group, found, dy, y, *map(place.statistic, (highest, total)))
    if (sink := call.arguments.get("sink")) is not None:
        yield _sink_gradient(results[3], sink, query, grad, output, (highest, total), call)


def _gradients(
    group: _Group, found: Sequence[Tensor], grad: Tensor, output: Tensor, *statistics: Tensor
) -> Iterator[Comparison]:
    def tile(rows: Runs, keys: Runs) -> tuple[Tensor, ...]:
        """The probabilities and the scores' gradient, each with the size of what is rounded."""
        weights, rough, _, _ = group.weights(rows, keys, *statistics)
        dy, v = take(grad, 1, rows).float(), take(group.value, 0, keys).float().mT
        terms, of_weights = dy * take(output, 1, rows), dy @ v
        delta = terms.sum(-1, keepdim=True)
        # Both are sums that can cancel, and so can their difference.
        cancelled = (dy.abs() @ v.abs() + terms.abs().sum(-1, keepdim=True)) * 2**-6
        size = rough * (of_weights.abs() + delta.abs() + cancelled)
        return weights, rough, weights * (of_weights - delta), size

    dq, dk, dv = (Sum(grad.dtype) for _ in range(3))
    rows, keys = runs(grad.shape[1]), runs(len(group.key))
    for part in group.key_parts():
        _, _, of_scores, size = tile(rows, part)
        dq.add_product(of_scores, take(group.key, 0, part).float() * group.scale, size)
    for part in group.row_parts():
        weights, rough, of_scores, size = (t.flatten(0, 1).mT for t in tile(part, keys))
        queries = take(group.query, 1, part).float().flatten(0, 1)
        dk.add_product(of_scores, queries * group.scale, size)
        dv.add_product(weights, take(grad, 1, part).flatten(0, 1), rough)
    samples = take(found[0], 1, rows), take(found[1], 0, keys), take(found[2], 0, keys)
    for name, own, total in zip(("query", "key", "value"), samples, (dq, dk, dv), strict=True):
        yield Comparison(f"the {name}'s gradient", own, total.value, total.slack(repeats=True))


def _identities(
    group: _Group, found: Sequence[Tensor], grad: Tensor, output: Tensor | None
) -> Iterator[Comparison]:
    """What holds for any dropout mask, if it is the one that the forward pass drew."""

    def summed(a: Tensor, b: Tensor) -> tuple[Tensor, Tensor]:
        dim, total, lost = a.dim() - 2, Sum(torch.bfloat16), []
        for part in parts(a.shape[dim], a.numel() // a.shape[dim]):
            x, y = take(a, dim, [part]).float(), take(b, dim, [part]).float()
            total.add_terms(x * y)
            lost.append(y.abs().flatten(0, -2).sum(0))
        slack = total.slack(repeats=True) / 2 + sum(lost) * (4 * subnormal_step(a.dtype))
        # Only fp16 can overflow from finite inputs.
        return total.value, slack if a.dtype == torch.float16 else slack.nan_to_num(0, 0)

    pairs = {"key times its gradient": ((found[1], group.key), (found[0], group.query))}
    if output is not None:
        pairs["value times its gradient"] = (found[2], group.value), (output, grad)
    for name, (left, right) in pairs.items():
        (own, slack), (wanted, more) = summed(*left), summed(*right)
        yield Comparison(f"the {name}", own, wanted, slack + more, torch.bfloat16)


def _sink_gradient(
    found: Tensor, sink: Tensor, query: Tensor, grad: Tensor, output: Tensor, stored: Any, call: Any
) -> Comparison:
    heads = query.shape[-2]
    if query.dim() == 3:
        spans = list(pairwise([0, *accumulate(q for q, _ in call.segments)]))
        blocks = ([s[a:b].view(heads, b - a, -1)[..., 0].mT for a, b in spans] for s in stored)
        highest, total = map(torch.cat, blocks)
    else:
        highest, total = (s[..., 0].permute(2, 0, 1) for s in stored)
    chosen, result = runs(heads, 1), Sum(query.dtype)
    for part in parts(len(query), grad[0].numel()):
        shape = *query[part].shape[:-1], -1
        dy, y = (take(tensor[part].reshape(shape), -2, chosen) for tensor in (grad, output))
        share = take((sink - highest[part]).exp() / total[part], -1, chosen)
        result.add_terms((dy.float() * y * -share[..., None]).mT)
    slack = result.slack() + result.value.abs() * tolerance(query.dtype)
    return Comparison(
        "the sink's gradient", take(found, 0, chosen), result.value, slack, None, True
    )


def decode(
    results: Any, query: Tensor, keys: Tensor, values: Tensor, lengths: list[int], call: Any
) -> Iterator[Comparison]:
    """One token of each request, ``[b, n, d]``, over a cache. `call` has the kernel's keywords."""
    each, table = query.shape[1] // keys.shape[2], call.get("block_table")
    for request, head in _chosen(lengths, keys.shape[2]):
        heads, length = slice(head * each, (head + 1) * each), lengths[request]
        key, value = (_cached(cache, table, request, length, head) for cache in (keys, values))
        group = _Group(query[request, heads, None], key, value, call["scale"])
        scores = (group.scores([slice(0, 1)], part)[0] for part in group.key_parts())
        lse = torch.cat([s.logsumexp(-1, True) for s in scores], -1).logsumexp(-1, True)
        found = results[0].view(query.shape)[request, heads, None]
        yield from _output(group, found, lse, torch.ones_like(lse))
        if call["softmax_lse_flag"]:
            slack = torch.full_like(lse, tolerance(query.dtype))
            yield Comparison("the log-sum-exp", results[1][request, heads], lse, slack, None, True)


def _cached(cache: Tensor, table: Tensor | None, request: int, length: int, head: int) -> Tensor:
    if table is None:
        return cache[request, :length, head]
    blocks = table[request, : -(-length // cache.shape[1])]
    chosen = (cache.index_select(0, blocks[part]) for part in parts(len(blocks), cache[0].numel()))
    return torch.cat([each[:, :, head].clone() for each in chosen]).flatten(0, 1)[:length]
