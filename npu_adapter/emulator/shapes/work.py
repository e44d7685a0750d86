"""The arithmetic, the memory traffic and the roofline of one launch.

This is the one count, for plans and benchmarks alike. It knows no cache and no launch's own time.
"""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from types import SimpleNamespace
from typing import Any, NamedTuple

from torch import Tensor

from npu_adapter.emulator.operators.definition import FLOPS
from npu_adapter.emulator.rates import ChipRates
from npu_adapter.emulator.shapes import hidden

_MATMULS = ("mm", "bmm", "addmm", "addmm_", "baddbmm", "baddbmm_")
# These touch the rows that they are given, and not the whole table.
_READS_ROWS = ("index_select", "index", "gather", "embedding")
_WRITES_ROWS = ("index_add_", "index_put_", "_index_put_impl_", "scatter_", "scatter_add_")


class Work(NamedTuple):
    operator: str
    flops: float
    #: With CANN's own casts and copies. Of a matmul, only those.
    bytes: int
    #: Of the arithmetic alone, at the rate of its dtype.
    matmul_seconds: float
    seconds: float
    launches: int = 1
    #: Of attention, and otherwise 0.
    head_size: int = 0


def of_bytes(name: str, moved: int, rates: ChipRates) -> Work:
    return Work(name, 0, moved, 0, moved / rates.memory_bytes)


def of_copy(source: Tensor, target: Tensor, rates: ChipRates) -> Work:
    return of_bytes("copy_", _bytes([source, target]) + hidden.in_copy(source, target), rates)


def of_operator(
    operator: Any,
    arguments: Mapping[str, Any],
    read: Sequence[Tensor],
    changed: Sequence[Tensor],
    made: Sequence[Tensor],
    rates: ChipRates,
) -> Work:
    """A matmul is bound by the slower of its arithmetic and its bytes, and any other by bytes."""
    name, written = operator.overloadpacket.__name__, [*changed, *made]
    moved = _bytes([*read, *written])
    if name in _MATMULS or FLOPS.get(operator):
        formula = FLOPS.get(operator) or (lambda _: 2 * written[0].numel() * read[-1].shape[-2])
        flops = formula(SimpleNamespace(**arguments))
        arithmetic = rates.matmul_seconds(flops, _dtype_of_products(read))
        if arguments.get("block_table") is not None:  # It reads some pages, and not the cache.
            moved = _bytes(written)
        copied = hidden.in_matmul(read)
        seconds = max(arithmetic, moved / rates.memory_bytes) + copied / rates.memory_bytes
        return Work(name, flops, copied, arithmetic, seconds, head_size=_head_size(name, arguments))
    if name in _READS_ROWS:
        moved = 2 * _bytes(written)
    elif name in _WRITES_ROWS:
        moved = 3 * _bytes(read[1:])
    elif name == "_fused_adamw_":  # Its schema lets it unscale the gradients, which it never does.
        moved -= _bytes(arguments["grads"])
    elif name == "npu_rotary_mul_backward" and not any(t.requires_grad for t in read[2:]):
        # op-plugin 517f2e7, RotaryMulBackwardKernelNpuOpApi.cpp: unless the angles are trained, the
        # kernel gets no input, and so has no gradients of theirs to write.
        moved -= _bytes([arguments["input"], *made[1:]])
    moved += hidden.in_operator(operator, arguments, read, changed, made)
    return of_bytes(name, moved, rates)


def _head_size(name: str, arguments: Mapping[str, Any]) -> int:
    if "attention" not in name:
        return 0
    heads = arguments.get("head_num") or arguments.get("num_heads") or 1
    are_joined = arguments.get("input_layout") in ("SBH", "BSH")
    return next(iter(arguments.values())).shape[-1] // (heads if are_joined else 1)


def _dtype_of_products(read: Sequence[Tensor]) -> str:
    """Sums, scales and statistics may be wider than the factors."""
    dtypes = [t.dtype for t in read if t.is_floating_point()] or [read[0].dtype]
    return str(min(dtypes, key=lambda dtype: dtype.itemsize)).removeprefix("torch.")


def _bytes(tensors: Sequence[Tensor]) -> int:
    """A broadcast dimension is read once."""
    return sum(
        t.itemsize * math.prod(n for n, step in zip(t.shape, t.stride(), strict=True) if step)
        for t in tensors
        if t.numel()
    )
