"""The lightning indexer, sparse attention, and the indexer's sparse and dense loss."""

from __future__ import annotations

from functools import partial
from typing import Any

import torch
from torch import Tensor

from npu_adapter.acceptance.comparison import close, compare, margin, noise
from npu_adapter.acceptance.definition import check, expect
from npu_adapter.acceptance.timings import size, timing
from npu_adapter.ops.attention import Options, attention
from npu_adapter.ops.dsa_kernels import Indexer, Run, Teacher, attend, indexer_loss, select

_HALF = (torch.bfloat16, torch.float16)
_ROWS, _KEYS, _COUNT = 8, 1060, 1024
# A short document, and the end of one that has more keys than a query takes.
_RUNS = (Run(range(5), range(5)), Run(range(5, _ROWS), range(5, _KEYS)))


def _visible() -> Tensor:
    visible = torch.zeros(_ROWS, _KEYS, dtype=torch.bool)
    for rows, keys in _RUNS:
        for row in rows:
            visible[row, keys.start : keys.stop - (rows.stop - 1 - row)] = True
    return visible


def _any_choice() -> tuple[Tensor, Tensor]:
    """Indices for the device, and which keys they choose."""
    indices = torch.full((_ROWS, _COUNT), -1, dtype=torch.int32)
    chosen = torch.zeros(_ROWS, _KEYS, dtype=torch.bool)
    for row, visible in enumerate(_visible()):
        keys = visible.nonzero()[:, 0]
        order = torch.randperm(len(keys))[:_COUNT]
        indices[row, : len(order)], chosen[row, keys[order]] = order.int(), True
    return indices.to("npu"), chosen


def _indexer() -> dict[str, Tensor]:
    query, weights, key = noise(_ROWS, 8, 128), noise(_ROWS, 8) / 32, noise(_KEYS, 128)
    return {"the query": query, "the weights": weights, "the key": key}


def _index_scores(query: Tensor, weights: Tensor, key: Tensor) -> Tensor:
    return ((query @ key.T).relu() * weights[..., None]).sum(1)


def _scores(query: Tensor, key: Tensor, taken: Tensor) -> Tensor:
    scores = (query.transpose(0, 1) @ key.permute(1, 2, 0)) * query.shape[-1] ** -0.5
    return scores.masked_fill(~taken, -torch.inf)


@check("npu_lightning_indexer picks the best keys, and puts them first", "dsa_kernels")
def lightning_indexer() -> str:
    errors, visible = [], _visible()
    for dtype in _HALF:
        query, weights, key = tensors = [x.to(dtype) for x in _indexer().values()]
        indexer = Indexer(query.to("npu"), weights.to("npu"), key.to("npu"))
        indices = select(indexer, _RUNS, 64).cpu().long()
        scores = _index_scores(*(x.double() for x in tensors))
        for row in range(_ROWS):
            own = scores[row, visible[row]]
            chosen = indices[row, : len(own)]
            is_valid = len(chosen.unique()) == len(
                chosen
            ) and 0 <= chosen.min() <= chosen.max() < len(own)
            expect(is_valid, f"a query that sees {len(own)} keys got {chosen.tolist()}")
            best, found = own.topk(len(chosen)).values, own[chosen].sort(descending=True).values
            errors.append(close("the chosen keys' scores", found, best, dtype))
    return margin(*errors)


@check("npu_sparse_flash_attention", "dsa_kernels")
def sparse_attention() -> str:
    indices, chosen = _any_choice()
    return margin(
        compare(
            lambda query, key: attend(query, key, 512, indices, _RUNS, 576**-0.5)[0],
            lambda q, k: (_scores(q, k, chosen).softmax(-1) @ k[:, 0, :512]).transpose(0, 1),
            {"the query": noise(_ROWS, 4, 576), "the key": noise(_KEYS, 1, 576)},
            _HALF,
        )
    )


def _loss(dtype: torch.dtype, is_sparse: bool) -> float:
    indices, chosen = _any_choice()
    taken, (groups, width) = (chosen, (1, 576)) if is_sparse else (_visible(), (32, 192))
    query, key = noise(_ROWS, 32, width).to(dtype), noise(_KEYS, groups, width).to(dtype)
    scores = _scores(query.double(), key.double(), taken)
    target = scores.softmax(-1).mean(0)
    teacher = Teacher(query.to("npu"), key.to("npu"), width**-0.5)
    if is_sparse:
        teacher = teacher._replace(indices=indices, lse=scores.logsumexp(-1).T.float().to("npu"))

    def fused(query: Tensor, weights: Tensor, key: Tensor) -> Tensor:
        return indexer_loss(Indexer(query, weights, key), teacher, _RUNS).to(dtype)

    def plain(*indexer: Tensor) -> Tensor:
        own = _index_scores(*indexer).masked_fill(~taken, -torch.inf).log_softmax(1)
        return (target[taken] * (target[taken].log() - own[taken])).sum()

    return compare(fused, plain, _indexer(), [dtype])


@check("npu_sparse_lightning_indexer_grad_kl_loss", "dsa_kernels")
def sparse_indexer_loss() -> str:
    return margin(*(_loss(dtype, is_sparse=True) for dtype in _HALF))


@check("npu_dense_lightning_indexer_grad_kl_loss, with its softmax_lse", "dsa_kernels")
def dense_indexer_loss() -> str:
    return margin(*(_loss(dtype, is_sparse=False) for dtype in _HALF))


@timing("sparse attention's forward, against a mask for dense attention", "dsa_kernels")
def sparse_attention_() -> Any:
    rows, keys, count = size(512), size(16384), size(2048)
    query, key = (noise(*shape, 576).to("npu", torch.bfloat16) for shape in ((rows, 32), (keys, 1)))
    indices = torch.rand(rows, keys - rows).topk(count).indices
    hidden = torch.ones(rows, keys, dtype=torch.bool).scatter_(1, indices, False)
    runs = (Run(range(rows), range(keys)),)
    sparse = partial(attend, query, key, 512, indices.int().to("npu"), runs, 576**-0.5)
    operands = query[:, None], key[:, None], key[:, None, :, :512].contiguous()
    return sparse, partial(attention, *operands, Options(576**-0.5, mask=hidden.to("npu")))
