"""The optimizer's passes over all gradients, on the foreach kernels that the NPU has."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence

import torch
from torch import Tensor


def l2_norm(tensors: Sequence[Tensor]) -> Tensor:
    """Return the norm of all elements as one fp32 number on the NPU, without a sync."""
    norms = [torch.zeros(1, device="npu")]
    for (alike,) in _alike(tensors):
        # A half-precision norm would be rounded, and in fp16 could overflow.
        wide = alike if alike[0].dtype == torch.float32 else [tensor.float() for tensor in alike]
        norms.append(torch.stack(torch._foreach_norm(wide)).to(norms[0].device))
    return torch.linalg.vector_norm(torch.cat(norms), dim=0, keepdim=True)


def scale_into(sources: Sequence[Tensor], results: Sequence[Tensor], scale: float) -> None:
    in_place = all(source is result for source, result in zip(sources, results, strict=True))
    for these, those in _alike(sources, results):
        if in_place:
            torch._foreach_mul_(those, scale)
        else:
            torch._foreach_copy_(those, these if scale == 1 else torch._foreach_mul(these, scale))


def _alike(*lists: Sequence[Tensor]) -> list[list[list[Tensor]]]:
    """Split parallel lists by device and dtype, which one launch cannot mix. Drop empty tensors."""
    groups = defaultdict(list)
    for row in zip(*lists, strict=True):
        if row[0].numel():
            groups[tuple((tensor.device, tensor.dtype) for tensor in row)].append(row)
    return [[list(column) for column in zip(*rows, strict=True)] for rows in groups.values()]
