"""Attention over each query's chosen keys, on ``npu_sparse_flash_attention``.

Outside its limits the choice becomes the mask of dense attention, for a block of rows at a time.
"""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any

import torch
import torch_npu
from torch import Tensor

from npu_adapter.ops import guard
from npu_adapter.ops.attention import Options, Packing, block_backward, block_forward, runs_fused
from npu_adapter.ops.derivatives import first_order_only
from npu_adapter.ops.dsa_kernels import checks, limits, masks
from npu_adapter.ops.dsa_kernels.limits import LATENT, rope_of, without_rope
from npu_adapter.ops.dsa_kernels.pieces import Piece, Runs, blocks, cut, over
from npu_adapter.ops.fallback import falls_back
from npu_adapter.ops.recent import launch

_HEADS = (1, 2, 4, 8, 16, 32, 64, 128)
_ABSORBED = 2  # The only attention_mode.


def attend(
    query: Tensor, key: Tensor, value: Tensor | int, indices: Tensor, runs: Runs, scale: float
) -> tuple[Tensor, Tensor]:
    """Return the output, which is differentiable, and the log-sum-exp ``[t, heads]``.

    Operands are ``[t, heads, d]``. A number as `value` stands for the key's first channels.
    """
    return _Attend.apply(query, key, value, indices, runs, scale)


def dense_lse(piece: Piece, query: Tensor, key: Tensor, scale: float) -> Tensor:
    """The log-sum-exp over all keys that causality leaves."""
    value = key[..., : limits.HEAD]  # The kernel needs one.

    def one(piece: Piece, query: Tensor, key: Tensor, value: Tensor) -> list[Tensor]:
        if len(piece.runs) > 1:
            options = Options(scale, causal=True, packing=Packing(piece.rows.ends, piece.keys.ends))
            return [block_forward(query, key, value, options).lse]
        operands = query[:, None], key[:, None], value[:, None]
        return [block_forward(*operands, Options(scale, causal=True)).lse[:, 0]]

    if runs_fused(query, key, value):
        return one(piece, query, key, value)[0]
    return over(_blocks(piece, query, key, value), one, [query], [key, value], 1)[0]


class _Attend(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        query: Tensor,
        key: Tensor,
        value: Tensor | int,
        indices: Tensor,
        runs: Runs,
        scale: float,
    ) -> tuple[Tensor, Tensor]:
        ctx.pieces, ctx.scale = cut(runs, query.device), scale
        if isinstance(value, Tensor):
            falls_back(_forward.operator, "the keys and values are not absorbed MLA's")
            by_key, route = [key, value], functools.partial(_masked_forward, scale=scale)
        else:
            by_key, route = [key], functools.partial(_latent_forward, width=value, scale=scale)
        output, lse = over(ctx.pieces, route, [query, indices], by_key, 2)
        output, lse = output.detach(), lse.detach()  # They may be views.
        ctx.save_for_backward(query, indices, output, lse, *by_key)
        ctx.mark_non_differentiable(lse)
        return output, lse

    @staticmethod
    @first_order_only("Sparse attention", "pass --attention-backend unfused")
    def backward(ctx: Any, grad: Tensor, _: Tensor) -> tuple[Tensor | None, ...]:
        query, indices, output, lse, *by_key = ctx.saved_tensors
        route = _latent_backward if len(by_key) == 1 else _masked_backward
        by_row = [query, indices, grad, output, lse]
        for_query, *others = over(
            ctx.pieces, functools.partial(route, scale=ctx.scale), by_row, by_key, 1
        )
        grads = [for_query, *(x.to(like.dtype) for x, like in zip(others, by_key, strict=True))]
        return *grads, *[None] * (6 - len(grads))


def _why_not(query: Tensor, key: Tensor, width: int) -> str | None:
    if query.shape[1] not in _HEADS:
        return "a rank's heads are no power of two up to 128"
    if width != LATENT:
        return f"the latent size is not {LATENT}"
    return limits.why_not_latent(query, key)


def _latent_forward(
    piece: Piece, query: Tensor, indices: Tensor, key: Tensor, width: int, scale: float
) -> Sequence[Tensor]:
    reason = _why_not(query, key, width)
    return launch(_forward, reason, piece, query, indices, key, width, scale)


def _latent_backward(piece: Piece, *tensors: Tensor, scale: float) -> Sequence[Tensor]:
    query, indices, grad, _, _, key = tensors
    reason = _why_not(query, key, grad.shape[-1]) or limits.why_not_trained(piece, indices)
    return launch(_backward, reason, piece, *tensors, scale)


def _forward_kernel(
    piece: Piece, query: Tensor, indices: Tensor, key: Tensor, _: int, scale: float
) -> tuple[Tensor, Tensor]:
    latent = without_rope(key)
    output, highest, total = torch_npu.npu_sparse_flash_attention(
        without_rope(query),
        latent,
        latent,
        indices[:, None].contiguous(),
        scale,
        actual_seq_lengths_query=piece.ends[0],
        actual_seq_lengths_kv=piece.ends[1],
        query_rope=rope_of(query),
        key_rope=rope_of(key),
        layout_query="TND",
        layout_kv="TND",
        sparse_mode=3,
        attention_mode=_ABSORBED,
        return_softmax_lse=True,
    )
    return output, (highest + total.log())[0]


def _backward_kernel(piece: Piece, *args: Any) -> tuple[Tensor, Tensor]:
    query, indices, grad, output, lse, key, scale = args
    latent, highest = without_rope(key), lse[None].contiguous()
    for_query, for_key, for_value, *ropes = torch.ops.npu.npu_sparse_flash_attention_grad(
        without_rope(query),
        latent,
        latent,
        indices[:, None].contiguous(),
        grad.contiguous(),
        output.contiguous(),
        highest,
        torch.ones_like(highest),
        scale,
        1,
        query_rope=rope_of(query),
        key_rope=rope_of(key),
        actual_seq_qlen=piece.ends[0],
        actual_seq_kvlen=piece.ends[1],
        layout="TND",
        sparse_mode=3,
        attention_mode=_ABSORBED,
    )
    for_key = torch.cat([for_key.float() + for_value, ropes[1].float()], -1)
    return torch.cat([for_query, ropes[0]], -1), for_key


def _plain_forward(
    piece: Piece, query: Tensor, indices: Tensor, key: Tensor, width: int, scale: float
) -> Sequence[Tensor]:
    return _masked_forward(piece, query, indices, key, key[..., :width], scale)


def _plain_backward(piece: Piece, *args: Any) -> tuple[Tensor, Tensor]:
    *by_row, key, scale = args
    width = by_row[2].shape[-1]
    for_query, for_key, for_value = _masked_backward(
        piece, *by_row, key, key[..., :width], scale=scale
    )
    for_key = for_key.to(by_row[-1].dtype)
    for_key[..., :width] += for_value
    return for_query, for_key


def _blocks(piece: Piece, query: Tensor, key: Tensor, value: Tensor) -> list[Piece]:
    """The fused kernel holds only the mask, but plain torch copies of each head's scores."""
    each = 1 if runs_fused(query, key, value) else 4 * query.shape[1]
    return blocks(piece, limits.SCORES // each)


def _masked(indices: Tensor, keys: int, scale: float) -> Options:
    seen = masks.seen_by(len(indices), keys, indices.device)
    return Options(scale, mask=masks.hidden(seen, keys, indices))


def _masked_forward(
    piece: Piece, query: Tensor, indices: Tensor, key: Tensor, value: Tensor, scale: float
) -> Sequence[Tensor]:
    def one(_: Piece, query: Tensor, indices: Tensor, key: Tensor, value: Tensor) -> list[Tensor]:
        operands = query[:, None], key[:, None], value[:, None]
        block = block_forward(*operands, _masked(indices, len(key), scale))
        return [block.output[:, 0], block.lse[:, 0]]

    return over(_blocks(piece, query, key, value), one, [query, indices], [key, value], 2)


def _masked_backward(piece: Piece, *tensors: Tensor, scale: float) -> Sequence[Tensor]:
    def one(_: Piece, query: Tensor, indices: Tensor, *others: Tensor) -> list[Tensor]:
        query, grad, output, lse, key, value = (x[:, None] for x in (query, *others))
        options = _masked(indices, len(key), scale)
        # Without dropout, there is nothing to replay but the route.
        replay = {} if runs_fused(query, key, value) else [None]
        grads = block_backward(grad, query, key, value, output, lse, options, replay)
        return [x[:, 0] for x in grads]

    parts = _blocks(piece, tensors[0], *tensors[-2:])
    if len(parts) == 1:
        return one(piece, *tensors)
    return over(parts, one, tensors[:-2], tensors[-2:], 1)


_forward = guard.Guarded(
    "npu_sparse_flash_attention",
    limits.PATCH,
    _forward_kernel,
    _plain_forward,
    limits.kind,
    checks.forward,
)
_backward = guard.Guarded(
    "npu_sparse_flash_attention_grad",
    limits.PATCH,
    _backward_kernel,
    _plain_backward,
    limits.kind,
    checks.backward,
)
