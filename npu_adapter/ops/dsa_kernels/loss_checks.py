"""The operands of the indexer's loss, and the guard's references for its kernels."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from npu_adapter.ops.dsa_kernels import checks, masks
from npu_adapter.ops.dsa_kernels.checks import Sample
from npu_adapter.ops.dsa_kernels.pieces import Piece, wide
from npu_adapter.ops.guard import samples
from npu_adapter.ops.guard.limits import ACCUMULATION, Comparison, Sum, subnormal_step, tolerance

_SMALLEST = 1e-8  # The kernels raise smaller probabilities to this, for the loss but not its slope.


class Operands(NamedTuple):
    """Those of one piece, with all of attention's heads. The first four make an `Indexer`."""

    index_query: Tensor
    weights: Tensor
    index_key: Tensor
    relu: bool
    query: Tensor
    key: Tensor
    lse: Tensor
    indices: Tensor | None
    scale: float

    def within(
        self, rows: Callable[[Tensor], Tensor], keys: Callable[[Tensor], Tensor]
    ) -> Operands:
        by_row = ["index_query", "weights", "query", "lse"]
        by_row += ["indices"] * (self.indices is not None)
        changes: dict[str, Any] = {name: rows(getattr(self, name)) for name in by_row}
        return self._replace(index_key=keys(self.index_key), key=keys(self.key), **changes)

    def by_group(self) -> tuple[Tensor, Tensor]:
        """The scaled query and the log-sum-exp, as ``[key heads, rows * their heads, -1]``."""
        tensors = self.query.to(wide(self.query)) * self.scale, self.lse[..., None]
        groups = self.key.shape[1]
        query, lse = (x.unflatten(1, (groups, -1)).transpose(0, 1).flatten(1, 2) for x in tensors)
        return query, lse

    def without_heads(self, by_group: Tensor) -> Tensor:
        return by_group.unflatten(1, (len(self.query), -1)).sum((0, 2))


def _index_softmax(
    query: Tensor, weights: Tensor, key: Tensor, hidden: Tensor
) -> tuple[Tensor, Tensor, Tensor]:
    """The scores, their log-sum-exp, and the largest error of either."""
    scores, errors = checks.index_scores(query, weights, key)
    scores = scores.masked_fill(hidden, -torch.inf)
    return scores, scores.logsumexp(1, keepdim=True), errors.masked_fill(hidden, 0).amax(1, True)


def index_lse(found: Tensor, piece: Piece, *args: Tensor) -> Iterator[Comparison]:
    query, weights, key = args
    for sample in checks.sampled(piece):
        future = masks.beyond(sample.seen(key.device), len(sample.run.keys))
        operands = sample.rows(query), sample.rows(weights), sample.keys(key)
        _, wanted, error = _index_softmax(*operands, future)
        slack = error + tolerance(torch.float32)
        yield Comparison("the log-sum-exp", sample.rows(found)[:, None], wanted, slack)


def _target(operands: Operands, hidden: Tensor) -> list[Tensor]:
    """Attention's mean over heads, and its rough."""
    (query, lse), tol = operands.by_group(), tolerance(operands.key.dtype)
    each, parts = operands.lse.numel() * 4 + operands.key[0].numel(), []
    for part in samples.parts(len(operands.key), max(1, each // 4)):
        keys = operands.key[part].transpose(0, 1).contiguous().float()
        # The norms bound the terms' magnitudes, without a second copy of the keys.
        errors = query.norm(dim=2, keepdim=True) * ACCUMULATION * keys.norm(dim=2)[:, None]
        pair = checks.probabilities(query @ keys.mT, errors, lse, tol)
        parts.append([operands.without_heads(x) for x in pair])
    heads = operands.query.shape[1]
    return [torch.cat(side, 1).masked_fill(hidden, 0) / heads for side in zip(*parts, strict=True)]


def loss(result: Sequence[Tensor], piece: Piece, *args: Any) -> Iterator[Comparison]:
    operands = Operands(*args)
    for sample in checks.sampled(piece):
        is_whole = len(piece.runs) == len(sample.places) == 1
        yield from _of_sample(result, sample, operands.within(sample.rows, sample.keys), is_whole)
    yield _balance(result[0], operands.index_query, result[2], operands.index_key)


def _of_sample(
    result: Sequence[Tensor], sample: Sample, operands: Operands, is_whole: bool
) -> Iterator[Comparison]:
    key, dtype = operands.index_key, operands.index_key.dtype
    tol = tolerance(dtype)
    hidden = masks.hidden(sample.seen(key.device), len(key), operands.indices)
    scores, lse, error = _index_softmax(*operands[:3], hidden)
    own, own_rough = checks.probabilities(scores, error, lse, tol)
    target, target_rough = _target(operands, hidden)
    grad, rough = (own - target)[:, None], (own_rough + target_rough)[:, None]
    query, weights = operands.index_query.float(), operands.weights.float()[..., None]
    for_query, for_weights, certain = Sum(dtype), Sum(dtype), torch.zeros_like(weights.mT)
    for part in samples.parts(len(key), weights.numel()):
        products, errors = checks.products(query, key[part].float().T)
        slopes = grad[..., part] * weights * (products > 0)
        # A product within its error of zero may fall on either side of the ReLU.
        share = (products > 0) + (products.abs() <= errors) / tol
        slopes_rough = rough[..., part] * weights.abs() * share
        for_query.add_product(slopes, key[part], slopes_rough)
        for_weights.add_product(grad[..., part], products.relu().mT, rough[..., part])
        certain = certain + rough[..., part] @ errors.mT
        if is_whole:
            for_key = Sum(dtype)
            factor, size = (samples.take(x.flatten(0, 1).T, 0) for x in (slopes, slopes_rough))
            for_key.add_product(factor, query.flatten(0, 1), size)
            found = samples.take(result[2][part], 0)
            slack = for_key.slack(repeats=True)
            yield Comparison("the key's gradient", found, for_key.value, slack, may_be_zero=True)
    found = sample.rows(result[0])
    yield Comparison("the query's gradient", found, for_query.value, for_query.slack(repeats=True))
    found, slack = sample.rows(result[1])[:, None], for_weights.slack(repeats=True) + certain
    yield Comparison("the weights' gradient", found, for_weights.value, slack, dtype)
    if is_whole:
        ratios = target.clamp_min(_SMALLEST).log() - own.clamp_min(_SMALLEST).log()
        slack = (target_rough * tol * (ratios.abs() + 1)).square().sum().sqrt() + error.sum()
        yield Comparison("the loss", result[3], (target * ratios).sum(), slack, dtype, True)


def _balance(for_query: Tensor, query: Tensor, for_key: Tensor, key: Tensor) -> Comparison:
    """A score depends only on each channel's product of query and key. So the two, times their
    gradients, have equal sums over all tokens, which no sample of rows could show."""
    sums, underflow = (
        [Sum(key.dtype), Sum(key.dtype)],
        torch.zeros_like(key[0], dtype=torch.float32),
    )
    for total, grad, tensor in zip(sums, (for_key, for_query), (key, query), strict=True):
        for part in samples.parts(len(tensor), max(1, tensor[0].numel() // 4)):
            rows = tensor[part].float().flatten(0, -2)
            total.add_terms(rows * grad[part].flatten(0, -2))
            underflow = underflow + rows.abs().sum(0) * subnormal_step(key.dtype)
    slack = sums[0].slack(repeats=True) + sums[1].slack(repeats=True) + underflow
    name = "the balance of the gradients"
    return Comparison(name, sums[0].value, sums[1].value, slack, key.dtype, may_be_zero=True)
