"""The arithmetic and the memory traffic of one launch."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from types import SimpleNamespace
from typing import Any, NamedTuple

import torch
from torch import Tensor

from npu_adapter.emulator.operators.definition import FLOPS

_MATMULS = ("mm", "bmm", "addmm", "addmm_", "baddbmm", "baddbmm_")
# These touch the rows that they are given, and not the whole table.
_READS_ROWS = ("index_select", "index", "gather", "embedding")
_WRITES_ROWS = ("index_add_", "index_put_", "_index_put_impl_", "scatter_", "scatter_add_")


class Work(NamedTuple):
    launches: int = 0
    flops: float = 0
    bytes: int = 0


def of_copy(source: Tensor, target: Tensor) -> Work:
    return Work(launches=1, bytes=_bytes([source, target]))


def of_operator(
    operator: Any, arguments: Mapping[str, Any], read: Sequence[Tensor], written: Sequence[Tensor]
) -> Work:
    """A matmul is bound by its arithmetic, and any other operator by its bytes."""
    name = operator.overloadpacket.__name__
    if name in _MATMULS:
        return Work(1, flops=2 * written[0].numel() * read[-1].shape[-2])
    if flops := FLOPS.get(operator):
        return Work(1, flops=flops(SimpleNamespace(**arguments)))
    if name in _READS_ROWS:
        return Work(1, bytes=2 * _bytes(written))
    if name in _WRITES_ROWS:
        return Work(1, bytes=3 * _bytes(read[1:]))
    moved = _bytes([*read, *written])
    if name in ("mul", "mul_"):
        # CANN writes a product in the wider dtype of its operands, and reads it again for a cast.
        wide = torch.result_type(arguments["self"], arguments["other"])
        moved += 2 * wide.itemsize * written[0].numel() * (wide != written[0].dtype)
    return Work(1, bytes=moved)


def _bytes(tensors: Sequence[Tensor]) -> int:
    """A broadcast dimension is read once."""
    return sum(
        t.itemsize * math.prod(n for n, step in zip(t.shape, t.stride(), strict=True) if step)
        for t in tensors
    )
