"""The guard's references for the choice of keys and for attention over them.

A `rough` is a size whose few roundings cover all that a right kernel may differ by.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from npu_adapter.ops.dsa_kernels import masks
from npu_adapter.ops.dsa_kernels.pieces import Piece, Run
from npu_adapter.ops.guard import samples
from npu_adapter.ops.guard.limits import ACCUMULATION, Comparison, Sum, tolerance

_ABSENT = -1e30  # The score of a key that was not chosen.


class Sample(NamedTuple):
    """Some queries of a run."""

    run: Run
    places: samples.Runs

    def rows(self, tensor: Tensor) -> Tensor:
        return samples.take(tensor[self.run.rows.start : self.run.rows.stop], 0, self.places)

    def keys(self, tensor: Tensor) -> Tensor:
        return tensor[self.run.keys.start : self.run.keys.stop]

    def seen(self, device: torch.device) -> Tensor:
        seen = masks.seen_by(len(self.run.rows), len(self.run.keys), device)
        return samples.take(seen, 0, self.places)


def sampled(piece: Piece) -> Iterator[Sample]:
    for place in samples.notable([len(run.keys) for run in piece.runs]):
        run = piece.runs[place]
        yield Sample(run, samples.runs(len(run.rows), 1))


def index_scores(query: Tensor, weights: Tensor, key: Tensor) -> tuple[Tensor, Tensor]:
    """The scores, and their error if a kernel rounds each head's product."""
    tol, query, weights = tolerance(query.dtype), query.float(), weights.float()[:, None]
    scores, errors = [], []
    for part in samples.parts(len(key), weights.numel()):
        keys = key[part].float().T
        products = (query @ keys).relu()
        certain = weights.abs() @ (query.abs() @ keys.abs()) * ACCUMULATION
        scores.append(weights @ products)
        errors.append((weights.square() @ products.square()).sqrt() * (tol / 2) + certain)
    return torch.cat(scores, 2)[:, 0], torch.cat(errors, 2)[:, 0]


def selection(indices: Tensor, piece: Piece, *args: Any) -> Iterator[Comparison]:
    """Keys whose scores all but tie may be exchanged, so it is the scores that must agree."""
    query, weights, key, _, count = args
    for sample in sampled(piece):
        keys, seen = len(sample.run.keys), sample.seen(key.device)
        scores, errors = index_scores(sample.rows(query), sample.rows(weights), sample.keys(key))
        chosen, width = sample.rows(indices), min(count, keys)
        found, wanted = (
            scores.masked_fill(masks.hidden(seen, keys, each), _ABSENT)
            .topk(width)
            .values.masked_fill(masks.beyond(seen, width), 0)
            for each in (chosen, None)
        )
        slack = 2 * errors.amax(1, keepdim=True)
        yield Comparison("the chosen keys' scores", found, wanted, slack, query.dtype)
        is_stray = ((chosen < 0) | (chosen >= seen)) & ~masks.beyond(seen, count)
        strays = is_stray.int()
        yield Comparison("indices out of range", strays, strays * 0, may_be_zero=True)


def probabilities(scores: Tensor, errors: Tensor, lse: Tensor, tol: float) -> tuple[Tensor, Tensor]:
    """The probabilities, and their rough."""
    exact = (scores - lse).exp()
    return exact, exact + ((scores - lse + errors).exp() - exact) / tol


def products(a: Tensor, b: Tensor) -> tuple[Tensor, Tensor]:
    """``a @ b`` for fp32, and the error of that sum."""
    return a @ b, a.abs() @ b.abs() * ACCUMULATION


def _with_their_keys(piece: Piece, indices: Tensor, key: Tensor) -> Iterator[tuple[int, Tensor]]:
    for sample in sampled(piece):
        rows, keys = sample.run
        for row in (row for place in sample.places for row in rows[place]):
            seen = len(keys) - (rows.stop - 1 - row)
            yield row, sample.keys(key)[:, 0].index_select(0, indices[row, :seen]).float()


def forward(result: Sequence[Tensor], piece: Piece, *args: Any) -> Iterator[Comparison]:
    (output, lse), (query, indices, key, width, scale) = result, args
    for row, keys in _with_their_keys(piece, indices, key):
        scores, errors = products(query[row].float() * scale, keys.T)
        wanted, error = scores.logsumexp(1, keepdim=True), errors.amax(1, keepdim=True)
        weights, rough = probabilities(scores, errors + error, wanted, tolerance(key.dtype))
        total = Sum(key.dtype)
        total.add_product(weights, keys[:, :width], rough)
        yield Comparison("the output", output[row], total.value, total.slack(repeats=True))
        slack = error + tolerance(key.dtype)
        yield Comparison("the log-sum-exp", lse[row, :, None], wanted, slack)


def _slopes(
    by_row: Sequence[Tensor], keys: Tensor, scale: float
) -> tuple[tuple[Tensor, Tensor], tuple[Tensor, Tensor]]:
    """The probabilities and the products' gradients, each with its rough."""
    tol = tolerance(by_row[0].dtype)
    query, grad, output, lse = (x.float() for x in by_row)
    weights, rough = probabilities(*products(query * scale, keys.T), lse[..., None], tol)
    slopes, errors = products(grad, keys[:, : grad.shape[-1]].T)
    terms = grad * output
    delta, error = terms.sum(-1, keepdim=True), terms.abs().sum(-1, keepdim=True) * ACCUMULATION
    size = slopes.abs() + delta.abs() + (errors + error) / tol
    return (weights, rough), (weights * (slopes - delta) * scale, rough * size * abs(scale))


def backward(result: Sequence[Tensor], piece: Piece, *args: Any) -> Iterator[Comparison]:
    query, indices, grad, output, lse, key, scale = args
    by_row = query, grad, output, lse
    for row, keys in _with_their_keys(piece, indices, key):
        slopes, rough = _slopes([x[row] for x in by_row], keys, scale)[1]
        total = Sum(key.dtype)
        total.add_product(slopes, keys, rough)
        slack = total.slack(repeats=True)
        yield Comparison("the query's gradient", result[0][row], total.value, slack)
    run = max(piece.runs, key=lambda run: len(run.rows))
    yield _key_gradient(result[1], run, by_row, indices, key, scale)


def _key_gradient(
    found: Tensor, run: Run, by_row: Sequence[Tensor], indices: Tensor, key: Tensor, scale: float
) -> Comparison:
    """Some keys, summed over all the queries that chose them."""
    whole, count = Sample(run, [slice(0, len(run.rows))]), len(run.keys)
    keys, seen = samples.take(whole.keys(key)[:, 0], 0).float(), whole.seen(key.device)
    *by_row, indices = map(whole.rows, (*by_row, indices))
    as_key, as_value = Sum(key.dtype), Sum(key.dtype)
    for part in samples.parts(len(run.rows), max(by_row[0][0].numel(), count) // 4):
        hidden = samples.take(masks.hidden(seen[part], count, indices[part]), 1)[:, None]
        query, grad, *_ = own = [x[part] for x in by_row]
        terms = zip((as_value, as_key), _slopes(own, keys, scale), (grad, query), strict=True)
        for total, pair, other in terms:
            factor, rough = (x.masked_fill(hidden, 0).flatten(0, 1).T for x in pair)
            total.add_product(factor, other.flatten(0, 1), rough)
    # The kernel rounds each of the two.
    tol, width = tolerance(key.dtype), as_value.value.shape[1]
    wanted, slack = as_key.value.clone(), as_key.slack(True) + as_key.value.abs() * tol
    wanted[:, :width] += as_value.value
    slack[:, :width] += as_value.slack(True) + as_value.value.abs() * tol
    found = samples.take(whole.keys(found)[:, 0], 0)
    return Comparison("the key's gradient", found, wanted, slack, key.dtype, may_be_zero=True)
