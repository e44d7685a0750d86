"""The indexer's loss: the KL divergence of its softmax from attention's mean over heads.

The kernels return the gradients with the loss, so the forward pass keeps those and nothing else.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
import torch_npu
from torch import Tensor

from npu_adapter.ops import guard
from npu_adapter.ops.derivatives import first_order_only
from npu_adapter.ops.dsa_kernels import limits, loss_checks, masks
from npu_adapter.ops.dsa_kernels.attention import dense_lse
from npu_adapter.ops.dsa_kernels.indexer import Indexer
from npu_adapter.ops.dsa_kernels.limits import HEAD, ROPE, rope_of, without_rope
from npu_adapter.ops.dsa_kernels.loss_checks import Operands
from npu_adapter.ops.dsa_kernels.pieces import MOST_ROWS, Piece, Runs, blocks, cut, wide
from npu_adapter.ops.recent import launch

_SMALLEST_TARGET = 1e-10  # Megatron's.
_REHEARSED_ROWS = 4


class Teacher(NamedTuple):
    """The attention that the indexer learns from.

    Attributes:
        query: ``[t, heads, d]``, this rank's heads.
        key: ``[keys, heads, d]``, or ``[keys, 1, d]`` if `is_shared`.
        is_shared: All heads of all ranks have the same keys.
        up: ``[heads, d, latent]``, which makes each head's keys of the shared key's first channels.
        indices: The chosen keys, if the loss is over those alone.
        lse: With `indices`, attention's log-sum-exp over them.
        group: The ranks that hold the other heads, and the same indexer.
    """

    query: Tensor
    key: Tensor
    scale: float
    is_shared: bool = False
    up: Tensor | None = None
    indices: Tensor | None = None
    lse: Tensor | None = None
    group: dist.ProcessGroup | None = None


def indexer_loss(indexer: Indexer, teacher: Teacher, runs: Runs) -> Tensor:
    """The sum over the queries of `runs`. Only the indexer gets gradients."""
    return _Loss.apply(*indexer, teacher, runs)


class _Loss(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, *args: Any) -> Tensor:
        indexer, (teacher, runs) = Indexer(*args[:4]), args[4:]
        totals = _totals(indexer)
        with torch.autocast(indexer.key.device.type, enabled=False):
            for piece, operands in _own_pieces(indexer, teacher, runs):
                _add(totals, piece, _of_piece(piece, operands))
        if runs and teacher.group is not None and teacher.group.size() > 1:
            for total in totals:
                dist.all_reduce(total, group=teacher.group)
        ctx.save_for_backward(*totals[:3])
        ctx.dtypes = [tensor.dtype for tensor in indexer[:3]]
        return totals[3]

    @staticmethod
    @first_order_only("The indexer's loss", "pass --attention-backend unfused")
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        # In fp32, or the factor would be rounded too.
        pairs = zip(ctx.saved_tensors, ctx.dtypes, strict=True)
        return *((x.to(wide(x)) * grad).to(dtype) for x, dtype in pairs), None, None, None


def _totals(indexer: Indexer) -> list[Tensor]:
    """For the gradients of the query, the weights and the key, and for the loss."""
    query, weights, key = indexer[:3]
    small = (key.new_zeros(shape, dtype=wide(key)) for shape in (weights.shape, key.shape, ()))
    return [query.new_zeros(query.shape), *small]


def _add(totals: list[Tensor], piece: Piece, results: Sequence[Tensor]) -> None:
    piece.rows.put(totals[0], results[0].to(totals[0].dtype))
    piece.rows.put(totals[1], results[1].to(totals[1].dtype))
    piece.keys.add(totals[2], results[2])
    totals[3].add_(results[3])


def _own_pieces(indexer: Indexer, teacher: Teacher, runs: Runs) -> Iterator[tuple[Piece, Operands]]:
    """The target needs every head. So ranks trade heads for rows, and each takes its own pieces."""
    if not runs:
        return
    group, key, up = teacher.group, teacher.key, teacher.up
    ranks, rank = (1, 0) if group is None else (group.size(), group.rank())
    if ranks > 1:
        key = key if teacher.is_shared else _all_heads(key.transpose(0, 1), group).transpose(0, 1)
        up = None if up is None else _all_heads(up, group)
    share = -(-sum(len(run.rows) for run in runs) // ranks)
    pieces = cut(runs, key.device, min(share, MOST_ROWS))
    for first in range(0, len(pieces), ranks):
        turn = pieces[first : first + ranks]
        query = _traded(teacher.query, turn, group)
        lse = None if teacher.lse is None else _traded(teacher.lse, turn, group)
        if rank >= len(turn):
            continue
        rows, keys = turn[rank].rows, turn[rank].keys
        own_key = keys.take(key) if up is None else _by_head(keys.take(key), up)
        operands = Operands(
            rows.take(indexer.query),
            rows.take(indexer.weights),
            keys.take(indexer.key),
            indexer.relu,
            query,
            own_key,
            dense_lse(turn[rank], query, own_key, teacher.scale) if lse is None else lse,
            None if teacher.indices is None else rows.take(teacher.indices),
            teacher.scale,
        )
        yield turn[rank], operands


def _all_heads(own: Tensor, group: Any) -> Tensor:
    every = own.new_empty((group.size() * len(own), *own.shape[1:]))
    dist.all_gather_into_tensor(every, own.contiguous(), group=group)
    return every


def _traded(tensor: Tensor, turn: Sequence[Piece], group: Any) -> Tensor:
    """All ranks' heads, for the rows of this rank's piece."""
    if group is None or group.size() == 1:
        return turn[0].rows.take(tensor)
    ranks = group.size()
    sizes = [piece.rows.ends[-1] for piece in turn] + [0] * (ranks - len(turn))
    own = sizes[group.rank()]
    received = tensor.new_empty((ranks * own, *tensor.shape[1:]))
    sent = torch.cat([piece.rows.take(tensor) for piece in turn])
    dist.all_to_all_single(received, sent, [own] * ranks, sizes, group=group)
    return received.unflatten(0, (ranks, own)).transpose(0, 1).flatten(1, 2)


def _by_head(key: Tensor, up: Tensor) -> Tensor:
    heads, _, latent = up.shape
    own = (key[:, 0, :latent] @ up.flatten(0, 1).T).unflatten(1, (heads, -1))
    return torch.cat([own, key[..., latent:].expand(-1, heads, -1)], -1)


def _of_piece(piece: Piece, operands: Operands) -> Sequence[Tensor]:
    query, key = operands.query, operands.key
    reason = (
        Indexer(*operands[:4]).why_not()
        or limits.why_not_half(query, key, operands.index_query)
        or limits.why_not_trained(piece, operands.indices)
    )
    if query.shape[1] not in (32, 64, 128) or operands.weights.shape[1] not in (8, 16, 32, 64):
        reason = "attention does not have 32, 64 or 128 heads, or the indexer 8, 16, 32 or 64"
    if operands.indices is not None:
        return launch(_sparse, reason or limits.why_not_latent(query, key), piece, *operands)
    if key.shape[1:] != (query.shape[1], HEAD + ROPE):
        reason = f"attention's heads do not each have keys of {HEAD} + {ROPE} channels"
    return launch(_dense, reason, piece, *operands)


def _arguments(piece: Piece, operands: Operands) -> tuple[list[Tensor], dict[str, Any]]:
    """What both kernels take."""
    indexer = operands.index_query, operands.index_key[:, None], operands.weights
    tensors = [without_rope(operands.query), without_rope(operands.key)]
    ropes = {"query_rope": rope_of(operands.query), "key_rope": rope_of(operands.key)}
    return [*tensors, *(x.contiguous() for x in indexer)], ropes | _lengths(piece)


def _lengths(piece: Piece) -> dict[str, Any]:
    ends = {"actual_seq_qlen": piece.rows.ends, "actual_seq_klen": piece.keys.ends}
    return {**ends, "layout": "TND", "sparse_mode": 3}


def _sparse_kernel(piece: Piece, *args: Any) -> tuple[Tensor, ...]:
    operands = Operands(*args)
    assert operands.indices is not None
    tensors, keywords = _arguments(piece, operands)
    highest = operands.lse[None].contiguous()
    query, key, weights, loss = torch_npu.npu_sparse_lightning_indexer_grad_kl_loss(
        *tensors,
        operands.indices[:, None].contiguous(),
        highest,
        torch.ones_like(highest),
        operands.scale,
        **keywords,
    )
    return query, weights, key[:, 0], loss[0]


def _dense_kernel(piece: Piece, *args: Any) -> tuple[Tensor, ...]:
    operands = Operands(*args)
    own = launch(_index_lse, None, piece, *operands[:3])[None].contiguous()
    tensors, keywords = _arguments(piece, operands)
    highest = operands.lse.T[..., None].contiguous()
    query, key, weights, loss = torch_npu.npu_dense_lightning_indexer_grad_kl_loss(
        *tensors,
        highest,
        torch.ones_like(highest),
        own,
        torch.ones_like(own),
        operands.scale,
        **keywords,
    )
    return query, weights, key[:, 0], loss[0]


def _lse_kernel(piece: Piece, query: Tensor, weights: Tensor, key: Tensor) -> Tensor:
    highest, total = torch_npu.npu_dense_lightning_indexer_softmax_lse(
        query.contiguous(), key[:, None].contiguous(), weights.contiguous(), **_lengths(piece)
    )
    return (highest + total.log())[0]


def _plain_lse(piece: Piece, query: Tensor, weights: Tensor, key: Tensor) -> Tensor:
    sums = []
    for block in blocks(piece, limits.SCORES // query.shape[1]):
        indexer = Indexer(block.rows.take(query), block.rows.take(weights), block.keys.take(key))
        scores = indexer.scores(indexer.products())
        rows, keys = scores.shape
        future = masks.beyond(masks.seen_by(rows, keys, key.device), keys)
        sums.append(scores.masked_fill_(future, -torch.inf).logsumexp(1))
    return torch.cat(sums)


def _plain(piece: Piece, *args: Any) -> list[Tensor]:
    operands = Operands(*args)
    totals = _totals(Indexer(*operands[:4]))
    for block in blocks(piece, limits.SCORES // operands.weights.shape[1]):
        _add(totals, block, _of_block(operands.within(block.rows.take, block.keys.take)))
    return totals


def _of_block(operands: Operands) -> tuple[Tensor, ...]:
    indexer = Indexer(*operands[:4])
    rows, keys = len(indexer.query), len(indexer.key)
    hidden = masks.hidden(masks.seen_by(rows, keys, indexer.key.device), keys, operands.indices)
    target = _summed_over_heads(operands).masked_fill_(hidden, 0)
    target /= target.sum(1, keepdim=True).clamp_min(_SMALLEST_TARGET)
    products = indexer.products()
    own = indexer.scores(products).masked_fill_(hidden, -torch.inf).log_softmax(1)
    loss = (target * (target.clamp_min(_SMALLEST_TARGET).log() - own.masked_fill(hidden, 0))).sum()
    grad = own.exp_().sub_(target)
    for_weights = (products @ grad[..., None])[..., 0]
    slopes = products.sign_() if indexer.relu else products.fill_(1)
    slopes = slopes.mul_(grad[:, None]).mul_(indexer.weights[..., None]).flatten(0, 1)
    for_query = (slopes @ indexer.key.to(slopes.dtype)).view(indexer.query.shape)
    return for_query, for_weights, slopes.T @ indexer.query.flatten(0, 1).to(slopes.dtype), loss


def _summed_over_heads(operands: Operands) -> Tensor:
    """Attention's probabilities, ``[rows, keys]``. Those of hidden keys mean nothing."""
    query, lse = operands.by_group()
    each = operands.lse.numel() + operands.key[0].numel()
    sums = []
    for key in operands.key.split(max(1, limits.SCORES // each)):
        scores = (query @ key.to(query.dtype).permute(1, 2, 0)).sub_(lse)
        sums.append(operands.without_heads(scores.clamp_(max=0).exp_()))
    return torch.cat(sums, 1)


def _last_rows(piece: Piece, *args: Any) -> tuple[Any, ...]:
    """Few enough that the loss and the keys' gradients can be checked too."""
    run = piece.runs[-1]
    few = Piece([run.part(-_REHEARSED_ROWS, len(run.rows))], piece.device)
    return few, *Operands(*args).within(few.rows.take, few.keys.take)


_sparse, _dense = (
    guard.Guarded(
        name, limits.PATCH, kernel, _plain, limits.kind, loss_checks.loss, rehearsal=_last_rows
    )
    for name, kernel in (
        ("npu_sparse_lightning_indexer_grad_kl_loss", _sparse_kernel),
        ("npu_dense_lightning_indexer_grad_kl_loss", _dense_kernel),
    )
)
_index_lse = guard.Guarded(
    "npu_dense_lightning_indexer_softmax_lse",
    limits.PATCH,
    _lse_kernel,
    _plain_lse,
    limits.kind,
    loss_checks.index_lse,
)
