"""Cross entropy over a sharded vocabulary, in blocks of rows.

The arithmetic is fp32, as Megatron's is, but only a block is ever that wide. Backward needs the
probabilities, which are kept in a tensor of the logits' size that then becomes their gradient. The
logits themselves are neither changed nor kept.

In bf16 that gradient is a product of two rounded numbers, since CANN would widen all of it to fp32
for an exact factor. The target's entry and the largest one, which carry nearly all of its norm, are
computed in fp32.
"""

from __future__ import annotations

from collections.abc import Hashable, Iterator
from typing import Any

import torch
import torch.distributed as dist
import torch_npu
from torch import Tensor

from npu_adapter.ops import chips
from npu_adapter.ops.derivatives import first_order_only
from npu_adapter.ops.guard import Guarded, rounded, samples
from npu_adapter.ops.guard.limits import Comparison
from npu_adapter.ops.recent import launch

# Times this, fp16 probabilities keep all their bits down to 2e-9.
_SCALE = 2.0**15
# Logits in a block. Its two fp32 copies then fit the 192 MB cache of A2.
_LARGEST_BLOCK = 2**24
_SMALLEST_BLOCK = 2**13
_WIDE_BYTES = 8
# Nothing says that a write by index takes offsets beyond int32.
_MOST_INDEXED = 2**31 - 1


def cross_entropy(logits: Tensor, target: Tensor, group: dist.ProcessGroup | None) -> Tensor:
    """The fp32 loss of each target. Rank r of `group` holds the r-th shard of the last dimension.

    A target outside the vocabulary, such as -100, counts as the largest logit in the loss and has
    no entry in the gradient, as in Megatron.
    """
    return _CrossEntropy.apply(logits, target, group)


class _CrossEntropy(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, logits: Tensor, target: Tensor, group: dist.ProcessGroup | None
    ) -> Tensor:
        width = logits.shape[-1]
        rows = logits.reshape(-1, width)
        is_sharded = group is not None and group.size() > 1
        wanted = target.reshape(len(rows), 1).long()
        if group is not None and is_sharded:
            wanted = wanted - group.rank() * width
        column = wanted.clamp(0, width - 1)
        elsewhere = column != wanted

        top, top_column = rows.max(-1, keepdim=True)
        top = top.float()
        if is_sharded:
            top.clamp_(min=torch.finfo(torch.float32).min)
        if rows.dtype == torch.bfloat16 and not is_sharded:
            top_share = _share_of_top(rows, top, top_column)
            # It moves fewer bytes than a copy of fp32 blocks, and its arithmetic is fp32 too.
            kept = torch.softmax(rows, -1)
        else:
            kept, top_share = _probabilities(rows, top_column, top if is_sharded else None)
        # The largest logit's probability is 1 / sum(exp(logit - largest)), and never underflows.
        total = top_share.reciprocal()
        if is_sharded:
            own_top, top = top, top.clone()
            dist.all_reduce(top, dist.ReduceOp.MAX, group)
            total.mul_(own_top.sub_(top).exp_())
        predicted = (rows.gather(1, column) - top).masked_fill_(elsewhere, 0)
        shard_share = None
        if is_sharded:
            sums = torch.stack([predicted, total])
            dist.all_reduce(sums, group=group)
            shard_share = total.div_(sums[1])
            predicted, total = sums
        loss = total.log_().sub_(predicted)

        ctx.save_for_backward(kept, column, elsewhere, loss, shard_share, top_column, top_share)
        ctx.shape = logits.shape
        return loss.view(target.shape).clone()  # Callers mask it in place.

    @staticmethod
    @first_order_only("The loss")
    def backward(ctx: Any, grad_loss: Tensor) -> tuple[Tensor, None, None]:
        gradient, column, elsewhere, loss, shard_share, top_column, top_share = ctx.saved_tensors
        grad_loss = grad_loss.reshape(-1, 1)
        factor = grad_loss if shard_share is None else grad_loss * shard_share
        dtype = gradient.dtype
        if dtype == torch.float16:
            factor, step = factor / _SCALE, _most_rows(gradient)
            # CANN widens what it multiplies by fp32, so its workspace grows with the block.
            for block, factors in zip(gradient.split(step), factor.split(step), strict=True):
                torch.mul(block, factors, out=block)
        else:
            gradient.mul_(factor.to(dtype))
        if dtype == torch.bfloat16:
            _put(gradient, top_column, (top_share * factor).to(dtype))
        # p - 1 from the loss, since the rounded p has lost it when the model is nearly sure.
        at_target = loss.neg().expm1_().mul_(grad_loss).to(dtype)
        _put(gradient, column, torch.where(elsewhere, gradient.gather(1, column), at_target))
        return gradient.view(ctx.shape), None, None


def _share_of_top(rows: Tensor, top: Tensor, top_column: Tensor) -> Tensor:
    """The fp32 probability of each row's largest logit, which is `top`."""
    # The wheel documents the kernel for A2 and A3, and cannot trace it.
    if torch.compiler.is_compiling() or torch_npu.npu.get_soc_version() in chips.A5:
        return _plain_share(rows, top, top_column)
    return launch(_share, None, rows, top, top_column)


def _kernel_share(rows: Tensor, top: Tensor, _: Tensor) -> Tensor:
    """Given sums of one, the kernel's softmax is exp(logit - top), widened as it is read."""
    top = top.flatten()
    ones, sums = torch.ones_like(top), torch.empty_like(top)
    for block in _quarters(rows):
        own = top[block]
        powers = torch_npu.npu_fused_cross_entropy_loss_with_max_sum(
            own, ones[block], own, vocab_parallel_logits=rows[block]
        )[1]
        torch.sum(powers, 1, out=sums[block])
        del powers
    return sums.reciprocal_()[:, None]


def _plain_share(rows: Tensor, top: Tensor, top_column: Tensor) -> Tensor:
    share = torch.empty_like(top)
    for block in _quarters(rows):
        torch.gather(rows[block].float().softmax(-1), 1, top_column[block], out=share[block])
    return share


def _quarters(rows: Tensor) -> list[slice]:
    """Blocks whose two fp32 copies need no more memory than the probabilities will."""
    step = min(max(len(rows) // 4, _SMALLEST_BLOCK // rows.shape[1], 1), _most_rows(rows))
    return [slice(start, start + step) for start in range(0, len(rows), step)]


def _compare_share(share: Tensor, *operands: Tensor) -> Iterator[Comparison]:
    for run in samples.runs(len(share)):
        wanted = _plain_share(*(operand[run] for operand in operands))
        yield Comparison("the largest probability", share[run], wanted)


def _kind(rows: Tensor, *_: Tensor) -> Hashable:
    return rounded(len(rows)), rows.shape[1], rows.is_contiguous()


_share = Guarded(
    "npu_fused_cross_entropy_loss_with_max_sum",
    "cross_entropy",
    _kernel_share,
    _plain_share,
    _kind,
    _compare_share,
)


def _probabilities(rows: Tensor, top_column: Tensor, top: Tensor | None) -> tuple[Tensor, Tensor]:
    """Return the softmax as it is kept, and its fp32 value at `top_column`.

    `top` is written there first, so that a shard that is masked throughout gives no NaN.
    """
    kept = rows.new_empty(rows.shape)
    if rows.dtype == torch.float32 and top is None:
        torch.softmax(rows, -1, out=kept)
        return kept, kept.gather(1, top_column)
    share = kept.new_empty(top_column.shape, dtype=torch.float32)
    for block, (wide, softmax) in _blocks(kept):
        wide.copy_(rows[block])
        if top is not None:
            _put(wide, top_column[block], top[block])
        torch.softmax(wide, -1, out=softmax)
        torch.gather(softmax, 1, top_column[block], out=share[block])
        if rows.dtype == torch.float16:
            torch.mul(softmax, _SCALE, out=kept[block])
        else:
            kept[block].copy_(softmax)
    return kept, share


def _blocks(kept: Tensor) -> Iterator[tuple[slice, Tensor]]:
    """Yield blocks of rows, each with two fp32 tensors of its shape to work in.

    Those lie in the rows of `kept` that are still unwritten, so the blocks shrink towards the end,
    and only the last few rows need memory of their own.
    """
    count, width = kept.shape
    memory = kept.view(-1).view(torch.uint8)
    row_bytes = width * kept.element_size()
    last_rows = min(max(count // 128, _SMALLEST_BLOCK // width, 1), count, _most_rows(kept))
    spare = kept.new_empty(last_rows * width * _WIDE_BYTES, dtype=torch.uint8)
    start = 0
    while start < count:
        left = count - start
        # The first of the two may lie where the block's result goes, as it is dead by then.
        size = min((left * row_bytes - 512) // (width * _WIDE_BYTES), _most_rows(kept))
        if size < last_rows:
            size, free = min(left, last_rows), spare
        else:
            free = memory[-(-start * row_bytes // 512) * 512 :]  # Aligned as the allocator would.
        work = free[: size * width * _WIDE_BYTES].view(torch.float32)
        yield slice(start, start + size), work.view(2, size, width)
        start += size


def _put(rows: Tensor, column: Tensor, values: Tensor) -> None:
    """Write one element of each row. CANN's scatter would read and write the whole rows."""
    step = _MOST_INDEXED // rows.shape[1]
    for part, where, what in zip(*(t.split(step) for t in (rows, column, values)), strict=True):
        numbers = torch.arange(len(part), device=part.device)
        part.index_put_((numbers, where.flatten()), what.flatten())


def _most_rows(rows: Tensor) -> int:
    return max(_LARGEST_BLOCK // rows.shape[1], 1)
