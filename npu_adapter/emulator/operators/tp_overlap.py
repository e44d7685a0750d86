"""``npu_all_gather_base_mm`` and ``npu_mm_reduce_scatter_base``, as on an Atlas A2.

The limits are those of op-plugin's C++ and of the two operators' pages. Neither has a gradient.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from npu_adapter.emulator.accounting import record_overlap
from npu_adapter.emulator.operators.definition import define, require

#: The groups whose name has been asked for.
communicators: dict[str, Any] = {}
_used: set[str] = set()

KINDS = {
    "npu::npu_all_gather_base_mm": "all_gather",
    "npu::npu_mm_reduce_scatter_base": "reduce_scatter",
}


def _check(x: Tensor, w: Tensor, world_size: int, bias: Tensor | None, rest: dict) -> None:
    require(world_size in (2, 4, 8), f"world_size should be 2, 4 or 8 on an A2, not {world_size}")
    require(x.dim() == w.dim() == 2, "Both inputs of mm are required to be 2D")
    require(x.shape[1] == w.shape[0], "The K-axis in the two inputs of Matmul must be equal")
    require(256 <= x.shape[1] < 65535, f"The K-axis must be in [256, 65535), not {x.shape[1]}")
    require(
        x.dtype == w.dtype and x.dtype in (torch.float16, torch.bfloat16),
        f"The inputs must both be float16 or bfloat16, not {x.dtype} and {w.dtype}",
    )
    require(x.is_contiguous(), "The left input must not be transposed")
    require(w.is_contiguous() or w.mT.is_contiguous(), "x2 must be dense, or a dense transpose")
    require(bias is None or not bias.any(), "A bias other than zero is not supported")
    require(rest["comm_turn"] == 0, "comm_turn must be 0")
    require(rest["comm_mode"] in (None, "ai_cpu"), "Only comm_mode='ai_cpu' is emulated")
    require(
        rest["x1_scale"] is None and rest["x2_scale"] is None,
        "When comm_mode is ai_cpu, quantization not supported",
    )


def begin(kind: str, arguments: Sequence[Any]) -> Any:
    """Count the collective of a call, and return its group."""
    x, w, hcom, world_size = arguments[:4]
    require(hcom in communicators, f"{hcom!r} is not a name from get_hccl_comm_name")
    group = communicators[hcom]
    require(group.size == world_size, f"world_size is {world_size}, but the group has {group.size}")
    require(_used <= {hcom}, "On an A2, all fused matmuls of a model must use one group")
    _used.add(hcom)
    elements = x.numel() * world_size if kind == "all_gather" else len(x) * w.shape[1]
    group.begin_inside_kernel(kind, elements * x.itemsize)
    record_overlap(kind, elements * x.itemsize)
    return group


def _gather_shapes(x: Tensor, w: Tensor, hcom: str, world_size: int, **rest: Any) -> Any:
    rows = len(x) * world_size
    gathered = x.new_empty((rows, x.shape[1]) if rest["gather_output"] else 0)
    return x.new_empty(rows, w.shape[1]), gathered


def _gather(x: Tensor, w: Tensor, hcom: str, world_size: int, *, bias: Any, **rest: Any) -> Any:
    _check(x, w, world_size, bias, rest)
    require(rest["gather_index"] == 0, "gather_index must be 0")
    group = begin("all_gather", (x, w, hcom, world_size))
    gathered = torch.cat(group.exchange_now([x.flatten()] * world_size)).view(-1, x.shape[1])
    product = (gathered.float() @ w.float()).to(x.dtype)
    return product, gathered if rest["gather_output"] else x.new_empty(0)


def _scatter_shapes(x: Tensor, w: Tensor, hcom: str, world_size: int, **_: Any) -> Tensor:
    return x.new_empty(len(x) // world_size, w.shape[1])


def _scatter(x: Tensor, w: Tensor, hcom: str, world_size: int, *, bias: Any, **rest: Any) -> Tensor:
    _check(x, w, world_size, bias, rest)
    require(len(x) % world_size == 0, "The M-axis in input should be divisible by world_size")
    require(rest["reduce_op"] == "sum", "reduce_op must be 'sum'")
    group = begin("reduce_scatter", (x, w, hcom, world_size))
    product = (x.float() @ w.float()).to(x.dtype)
    shares = group.exchange_now(product.view(world_size, -1).unbind())
    return torch.stack(shares).sum(0).view(-1, w.shape[1])


_QUANTISED = "Tensor? bias=None, Tensor? x1_scale=None, Tensor? x2_scale=None"
_MODE = "int comm_turn=0, ScalarType? output_dtype=None, str? comm_mode=None"
define(
    "npu_all_gather_base_mm(Tensor input, Tensor x2, str hcom, int world_size, *, "
    f"{_QUANTISED}, int gather_index=0, bool gather_output=True, {_MODE}) -> (Tensor, Tensor)",
    _gather,
    shapes=_gather_shapes,
)
define(
    "npu_mm_reduce_scatter_base(Tensor input, Tensor x2, str hcom, int world_size, *, "
    f'str reduce_op="sum", {_QUANTISED}, {_MODE}) -> Tensor',
    _scatter,
    shapes=_scatter_shapes,
)
