"""Adds a linear's weight gradient straight into the buffer that is reduced."""

from __future__ import annotations

import itertools
from collections.abc import Hashable, Sequence
from operator import attrgetter

import torch
import torch_npu
from torch import Tensor

from npu_adapter.ops.fallback import falls_back, kernel_takes, missing, note_if_missing
from npu_adapter.ops.group_ends import group_ends, upload
from npu_adapter.ops.guard import Guarded, matmuls, rounded
from npu_adapter.settings import disabled_operators

_OPERATOR = "npu_grouped_matmul_add_"
# The kernel works out its offsets in 32 bits.
_MOST_ELEMENTS = 2**31 - 1
# CANN does not check this: on A2 and A3, a longer row is read with a wrong stride.
_WIDEST = 65535
_MOST_GROUPS = 1024
# The rows and columns of a piece. Each is copied, so a small one saves memory.
_PIECE = 16384
_MISSING = "this CANN does not have it"
# With one dtype throughout, torch's own matmul adds in place.
_MIXED = {(half, half, torch.float32) for half in (torch.float16, torch.bfloat16)}


def accumulate(inputs: Tensor, grad_output: Tensor, main_grad: Tensor) -> None:
    """``main_grad += grad_output.T @ inputs``, over all leading dimensions."""
    if not inputs.numel():
        return  # An expert that got no token.
    inputs = inputs.reshape(-1, inputs.shape[-1])
    grad_output = grad_output.reshape(-1, grad_output.shape[-1])
    (rows, width), height = inputs.shape, grad_output.shape[1]
    # Nearly every call is one launch as it stands, and need not pay for the search for groups.
    if not (
        (inputs.dtype, grad_output.dtype, main_grad.dtype) in _MIXED
        and (len(grad_output), *main_grad.shape) == (rows, height, width)
        and 0 < height <= _WIDEST
        and width <= _WIDEST
        and max(rows * width, rows * height, height * width) <= _MOST_ELEMENTS
        and main_grad.is_contiguous()
        and _OPERATOR not in missing
        and inputs.device.type == "npu"
        and _OPERATOR not in disabled_operators
    ):
        accumulate_grouped(inputs, grad_output, [main_grad], [rows])
        return
    total = main_grad.as_strided((1, height, width), (height * width, width, 1))
    ends = group_ends((rows,), inputs.device)
    try:
        _add(total, grad_output.contiguous(), inputs.contiguous(), ends, (rows,))
    except RuntimeError as error:
        note_if_missing(_OPERATOR, error)
        accumulate_grouped(inputs, grad_output, [main_grad], [rows])


def accumulate_grouped(
    inputs: Tensor, grad_output: Tensor, main_grads: Sequence[Tensor], counts: Sequence[int]
) -> None:
    """The same for each expert, whose rows of the two 2-D operands are the next of `counts`.

    Experts whose `main_grads` follow each other in memory share one launch.
    """
    shapes = set(map(attrgetter("shape"), main_grads))
    # The kernel checks none of this, and would write outside the buffer.
    if (
        len(counts) != len(main_grads)
        or not sum(counts) == len(inputs) == len(grad_output)
        or shapes - {(grad_output.shape[1], inputs.shape[1])}
    ):
        raise ValueError(
            f"Inputs of {list(inputs.shape)} and output gradients of {list(grad_output.shape)}, in "
            f"groups of {list(counts)} rows, do not fit {len(main_grads)} main_grad of "
            f"{list(map(list, shapes))}."
        )
    if not inputs.numel() or not grad_output.numel():
        return
    if (
        (inputs.dtype, grad_output.dtype, *set(map(attrgetter("dtype"), main_grads))) in _MIXED
        and not ((why := _why_not(main_grads)) and falls_back(_OPERATOR, why))
        and kernel_takes(_OPERATOR, inputs)
    ):
        if _on_kernel(inputs, grad_output, main_grads, tuple(counts)):
            return
        falls_back(_OPERATOR, _MISSING)
    parts = zip(inputs.split(list(counts)), grad_output.split(list(counts)), strict=True)
    for (x, dy), main_grad in zip(parts, main_grads, strict=True):
        if len(x):
            accumulate_plainly(x, dy, main_grad)


def accumulate_plainly(inputs: Tensor, grad_output: Tensor, main_grad: Tensor) -> None:
    if inputs.dtype == grad_output.dtype == main_grad.dtype:
        main_grad.addmm_(grad_output.t(), inputs)
    else:
        main_grad.add_(grad_output.t() @ inputs)


def _why_not(main_grads: Sequence[Tensor]) -> str | None:
    if _OPERATOR in missing:
        return _MISSING
    return None if all(map(Tensor.is_contiguous, main_grads)) else "main_grad is not contiguous"


def _add_plainly(total: Tensor, grad: Tensor, x: Tensor, _: Tensor, counts: Sequence[int]) -> None:
    for matrix, dy, rows in zip(total, grad.split(counts), x.split(counts), strict=True):
        accumulate_plainly(rows, dy, matrix)


def _kind(total: Tensor, grad: Tensor, x: Tensor, _: Tensor, counts: Sequence[int]) -> Hashable:
    return x.dtype, total.shape, rounded(len(x)), 0 in counts


_add = Guarded(
    _OPERATOR,
    "grad_accumulation",
    lambda *args: torch_npu.npu_grouped_matmul_add_(*args[:-1]),
    _add_plainly,
    _kind,
    matmuls.added,
    before=matmuls.before_adding,
    rehearsal=matmuls.adding_rehearsal,
    spreads=slice(1, 3),
)


def _on_kernel(
    inputs: Tensor, grad_output: Tensor, main_grads: Sequence[Tensor], counts: tuple[int, ...]
) -> bool:
    """False if CANN lacks the kernel, which the first call tells before it adds anything."""
    fits = (
        max(main_grads[0].shape) <= _WIDEST
        and max(inputs.numel(), grad_output.numel(), main_grads[0].numel()) <= _MOST_ELEMENTS
    )
    try:
        if fits:
            _add_blocks(inputs.contiguous(), grad_output.contiguous(), main_grads, counts)
        else:
            parts = zip(inputs.split(counts), grad_output.split(counts), main_grads, strict=True)
            for x, dy, main_grad in parts:
                _add_pieces(x, dy, main_grad)
    except RuntimeError as error:
        note_if_missing(_OPERATOR, error)
        return False
    return True


def _add_pieces(inputs: Tensor, grad_output: Tensor, main_grad: Tensor) -> None:
    """For one matrix beyond the kernel's limits, such as the output layer's."""
    height, width = main_grad.shape
    # While its rows stay whole, a piece of main_grad is dense, and the kernel adds in place.
    for columns in _cuts(width, _WIDEST):
        for tokens in _cuts(len(inputs), _PIECE):
            x = inputs[tokens, columns].contiguous()
            ends = group_ends((len(x),), x.device)
            for rows in _cuts(height, _PIECE):
                target = main_grad[rows, columns]
                total = target.contiguous()
                _add(total[None], grad_output[tokens, rows].contiguous(), x, ends, (len(x),))
                if total is not target:
                    target.copy_(total)


def _cuts(size: int, most: int) -> list[slice]:
    step = most if size <= most else _PIECE
    return [slice(start, start + step) for start in range(0, size, step)]


def _add_blocks(
    inputs: Tensor, grad_output: Tensor, main_grads: Sequence[Tensor], counts: tuple[int, ...]
) -> None:
    blocks = _blocks(main_grads)
    if len(blocks) == 1:
        ends = group_ends(counts, inputs.device)
    else:
        each = (itertools.accumulate(counts[block]) for block in blocks)
        ends = upload([end for block in each for end in block], inputs.device)
    height, width = main_grads[0].shape
    rows = slice(0, 0)
    for block in blocks:
        rows = slice(rows.stop, rows.stop + sum(counts[block]))
        if rows.start == rows.stop:
            continue
        size = block.stop - block.start, height, width
        total = main_grads[block.start].as_strided(size, (height * width, width, 1))
        _add(total, grad_output[rows], inputs[rows], ends[block], counts[block])


def _blocks(main_grads: Sequence[Tensor]) -> list[slice]:
    """The runs of experts whose gradients are one stretch of one buffer, and fit one launch."""
    longest = min(_MOST_GROUPS, _MOST_ELEMENTS // main_grads[0].numel())
    starts = [0]
    for expert, (before, own) in enumerate(itertools.pairwise(main_grads), 1):
        if (
            expert - starts[-1] == longest
            or own.storage_offset() != before.storage_offset() + before.numel()
            or own.untyped_storage() is not before.untyped_storage()
        ):
            starts.append(expert)
    return list(map(slice, starts, [*starts[1:], len(main_grads)]))
