"""The arithmetic and the memory traffic of one launch."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from itertools import pairwise
from typing import Any, NamedTuple

from torch import Tensor

from npu_adapter.planning.values import tensors_in

_MATMULS = ("mm", "bmm", "addmm", "addmm_", "baddbmm", "baddbmm_")
# These touch the rows that they are given, and not the whole table.
_READS_ROWS = ("index_select", "index", "gather", "embedding")
_WRITES_ROWS = ("index_add_", "index_put_", "_index_put_impl_", "scatter_", "scatter_add_")
_CAUSAL_MODES = (2, 3, 4)


class Work(NamedTuple):
    launches: int = 0
    flops: float = 0
    bytes: int = 0


def of_copy(source: Tensor, target: Tensor) -> Work:
    return Work(launches=1, bytes=_bytes([source, target]))


def of_operator(
    name: str, arguments: Mapping[str, Any], read: Sequence[Tensor], written: Sequence[Tensor]
) -> Work:
    """A matmul is bound by its arithmetic, and any other operator by its bytes."""
    name = name.partition("::")[2]
    if name in _MATMULS:
        return Work(1, flops=2 * written[0].numel() * read[-1].shape[-2])
    if name.startswith("npu_fusion_attention"):
        return Work(1, flops=_attention(arguments) * (2.5 if "grad" in name else 1))
    if name == "npu_all_gather_base_mm":
        return Work(1, flops=_products(arguments, written) * arguments["world_size"])
    if name.startswith("npu_") and ("matmul" in name or "_mm" in name):
        return Work(1, flops=_products(arguments, written))
    if name in _READS_ROWS:
        return Work(1, bytes=2 * _bytes(written))
    if name in _WRITES_ROWS:
        return Work(1, bytes=3 * _bytes(read[1:]))
    return Work(1, bytes=_bytes([*read, *written]))


def _bytes(tensors: Sequence[Tensor]) -> int:
    """A broadcast dimension is read once."""
    return sum(
        t.itemsize * math.prod(n for n, step in zip(t.shape, t.stride(), strict=True) if step)
        for t in tensors
    )


def _products(arguments: Mapping[str, Any], written: Sequence[Tensor]) -> float:
    """Each element of the left operand meets one row of a weight, whatever the groups."""
    left = next(arguments[name] for name in ("x", "x1", "input", "self") if name in arguments)
    return 2 * sum(tensor.numel() for tensor in tensors_in([left])) * written[0].shape[-1]


def _attention(arguments: Mapping[str, Any]) -> float:
    """The two products of the forward pass, without the blocks that a causal mask hides."""
    query, key, value = (arguments[name] for name in ("query", "key", "value"))
    if ends := arguments.get("actual_seq_qlen"):
        lengths = [
            [end - start for start, end in pairwise((0, *side))]
            for side in (ends, arguments["actual_seq_kvlen"])
        ]
        keys_seen = sum(q * k for q, k in zip(*lengths, strict=True)) / ends[-1]
    else:
        keys_seen = key.shape[arguments["input_layout"].index("S")]
    if arguments.get("sparse_mode") in _CAUSAL_MODES:
        keys_seen = min(keys_seen / 2, arguments["pre_tockens"])
    return 2 * query.numel() * keys_seen * (1 + value.numel() / key.numel())
