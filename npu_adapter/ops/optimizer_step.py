"""The optimizer's passes over all gradients, on the NPU's foreach kernels and fused AdamW."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence

import torch
from torch import Tensor

from npu_adapter.ops.fallback import falls_back
from npu_adapter.ops.guard import Guarded
from npu_adapter.ops.guard import optimizer as checks
from npu_adapter.torch_compat import fused_adamw

#: The most elements that are widened to fp32 at once.
LONGEST_PIECE = 2**24


def l2_norm(tensors: Sequence[Tensor]) -> Tensor:
    """Return the norm of all elements as one fp32 number on the NPU, without a sync."""
    norms = [torch.zeros(1, device="npu")]
    for (alike,) in _alike(tensors):
        if alike[0].dtype == torch.float32:
            each = _norms(alike)
        else:
            # A half-precision norm would be rounded, and in fp16 could overflow. A wide copy of
            # all the tensors would take twice their memory.
            length = min(sum(tensor.numel() for tensor in alike) // 16 + 4096, LONGEST_PIECE)
            pieces = (piece for tensor in alike for piece in tensor.flatten().split(length))
            each = tuple(torch.linalg.vector_norm(piece.float()) for piece in pieces)
        norms.append(torch.stack(each).to(norms[0].device))
    return torch.linalg.vector_norm(torch.cat(norms), dim=0, keepdim=True)


def scale_into(sources: Sequence[Tensor], results: Sequence[Tensor], scale: float) -> None:
    in_place = all(source is result for source, result in zip(sources, results, strict=True))
    for these, those in _alike(sources, results):
        if in_place:
            _scale(those, scale)
        else:
            _copy(those, these, scale)


def step_count(count: int) -> Tensor:
    """The number of the step, from 1, as `adamw` takes it. Filled in: a copy would block."""
    return torch.full((1,), count, dtype=torch.int64, device="npu")


def adamw(rows: Sequence[Sequence[Tensor]], count: Tensor, **settings: float) -> None:
    """Step each row of weight, gradient and the two moments, all of one dtype, in one pass.

    The kernel ignores a loss scale and an overflow flag, so the caller unscales and skips.
    """
    if falls_back("_fused_adamw_", None):
        return _plain_adamw(rows, int(count), **settings)
    for lists in _alike(*zip(*rows, strict=True)):
        _adamw(lists, count, settings)


def _plain_adamw(rows: Sequence[Sequence[Tensor]], count: int, **settings: float) -> None:
    lr, beta1, beta2 = settings["lr"], settings["beta1"], settings["beta2"]
    for weight, gradient, mean, squares in rows:
        mean.lerp_(gradient, 1 - beta1)
        squares.mul_(beta2).addcmul_(gradient, gradient, value=1 - beta2)
        spread = squares.sqrt().div_((1 - beta2**count) ** 0.5).add_(settings["eps"])
        weight.mul_(1 - lr * settings["weight_decay"])
        weight.addcdiv_(mean, spread, value=-lr / (1 - beta1**count))


def _plain_copy(targets: Sequence[Tensor], sources: Sequence[Tensor], scale: float) -> None:
    for target, source in zip(targets, sources, strict=True):
        target.copy_(source * scale)


_norms = Guarded(
    "_foreach_norm",
    "optimizer_step",
    lambda tensors: torch._foreach_norm(tensors),
    lambda tensors: [torch.linalg.vector_norm(tensor) for tensor in tensors],
    checks.kind_of_list,
    checks.norms,
)
_scale = Guarded(
    "_foreach_mul_",
    "optimizer_step",
    lambda tensors, scale: torch._foreach_mul_(tensors, scale),
    lambda tensors, scale: [tensor.mul_(scale) for tensor in tensors],
    lambda tensors, scale: checks.kind_of_list(tensors),
    checks.scaled,
    before=checks.before_scaling,
    spreads=slice(0),
)
_copy = Guarded(
    "_foreach_copy_",
    "optimizer_step",
    lambda those, these, scale: torch._foreach_copy_(
        those, these if scale == 1 else torch._foreach_mul(these, scale)
    ),
    _plain_copy,
    lambda those, these, scale: (checks.kind_of_list(these), those[0].dtype, scale == 1),
    checks.copied,
    spreads=slice(0),
)
_adamw = Guarded(
    "_fused_adamw_",
    "optimizer_step",
    lambda lists, count, settings: fused_adamw(*lists, count=count, **settings),
    lambda lists, count, settings: _plain_adamw(
        [*zip(*lists, strict=True)], int(count), **settings
    ),
    lambda lists, count, settings: (checks.kind_of_list(lists[0]), settings["weight_decay"] > 0),
    checks.adamw,
    before=checks.before_adamw,
    rehearsal=checks.adamw_rehearsal,
    spreads=slice(0),
)


def _alike(*lists: Sequence[Tensor]) -> list[list[list[Tensor]]]:
    """Split parallel lists by device and dtype, which one launch cannot mix. Drop empty tensors."""
    groups = defaultdict(list)
    for row in zip(*lists, strict=True):
        if row[0].numel():
            groups[tuple((tensor.device, tensor.dtype) for tensor in row)].append(row)
    return [[list(column) for column in zip(*rows, strict=True)] for rows in groups.values()]
