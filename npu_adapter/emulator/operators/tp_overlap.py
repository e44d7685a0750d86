"""``npu_all_gather_base_mm`` and ``npu_mm_reduce_scatter_base``. Neither has a gradient."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from npu_adapter.emulator.accounting import record_overlap
from npu_adapter.emulator.chips import A2, A3, A5, current_chip
from npu_adapter.emulator.operators.definition import define, require
from npu_adapter.emulator.operators.pages import BEFORE_A5, Page, plugin_page, transformer_page

_GATHER = transformer_page(
    "npu_all_gather_base_mm", "0e49672", "mc2/all_gather_matmul", "AllGatherMatmul"
)
_GATHER_V2 = transformer_page(
    "npu_all_gather_base_mm", "0e49672", "mc2/all_gather_matmul_v2", "AllGatherMatmulV2"
)
_SCATTER = transformer_page(
    "npu_mm_reduce_scatter_base", "0d1f0cb", "mc2/matmul_reduce_scatter", "MatmulReduceScatter"
)
_SIZES = {A2: (2, 4, 8), A3: (2, 4, 8, 16, 32), A5: (2, 4, 8, 16, 32, 64)}
_BLOCK_BYTES = 256 << 20

#: The groups whose name has been asked for.
communicators: dict[str, Any] = {}
_used: set[str] = set()

KINDS = {
    "npu::npu_all_gather_base_mm": "all_gather",
    "npu::npu_mm_reduce_scatter_base": "reduce_scatter",
}


def _check(page: Page, x: Tensor, w: Tensor, world_size: int, rest: dict) -> None:
    sizes = _SIZES[current_chip()]
    page.require(world_size in sizes, f"world_size should be one of {sizes}, not {world_size}")
    page.require(x.dim() == w.dim() == 2, "Both inputs of mm are required to be 2D")
    page.require(x.shape[1] == w.shape[0], "The K-axis in the two inputs of Matmul must be equal")
    page.require(256 <= x.shape[1] < 65535, f"The K-axis must be in [256, 65535), not {x.shape[1]}")
    page.require(
        x.dtype == w.dtype and x.dtype in (torch.float16, torch.bfloat16),
        f"The inputs must both be float16 or bfloat16, not {x.dtype} and {w.dtype}",
    )
    page.require(x.is_contiguous(), "The left input must not be transposed")
    page.require(
        w.is_contiguous() or w.mT.is_contiguous(), "x2 must be dense, or a dense transpose"
    )
    if (bias := rest["bias"]) is not None:
        page.require(bias.shape == w.shape[1:], "The bias needs one number for each column")
        page.require(
            bias.is_meta or not bias.any(), "A bias other than zero is not supported", on=BEFORE_A5
        )
    page.require(rest["comm_turn"] == 0, "comm_turn must be 0")
    require(rest["comm_mode"] in (None, "ai_cpu"), "Only comm_mode='ai_cpu' is emulated")
    plugin_page(page.operator).require(
        rest["x1_scale"] is None and rest["x2_scale"] is None,
        "When comm_mode is ai_cpu, quantization not supported",
    )


def _product(x: Tensor, w: Tensor, bias: Tensor | None) -> Tensor:
    return (x.float() @ w.float() + (0 if bias is None else bias)).to(x.dtype)


def begin(kind: str, arguments: Sequence[Any]) -> Any:
    """Count the collective of a call, and return its group."""
    x, w, hcom, world_size = arguments[:4]
    require(hcom in communicators, f"{hcom!r} is not a name from get_hccl_comm_name")
    group = communicators[hcom]
    require(group.size == world_size, f"world_size is {world_size}, but the group has {group.size}")
    page = _GATHER if kind == "all_gather" else _SCATTER
    page.require(_used <= {hcom}, "all fused matmuls of a model must use one group", on=[A2])
    _used.add(hcom)
    elements = x.numel() * world_size if kind == "all_gather" else len(x) * w.shape[1]
    group.begin_inside_kernel(kind, elements * x.itemsize)
    record_overlap(kind, elements * x.itemsize)
    return group


def _gather_shapes(x: Tensor, w: Tensor, hcom: str, world_size: int, **rest: Any) -> Any:
    _check(_GATHER, x, w, world_size, rest)
    _GATHER.require(rest["gather_index"] == 0, "gather_index must be 0")
    rows = len(x) * world_size
    _GATHER_V2.require(
        rows * x.shape[1] * x.itemsize <= 63 * _BLOCK_BYTES,
        "it gathers at most 63 x 256 MB",
        on=[A5],
    )
    gathered = x.new_empty((rows, x.shape[1]) if rest["gather_output"] else 0)
    return x.new_empty(rows, w.shape[1]), gathered


def _gather(x: Tensor, w: Tensor, hcom: str, world_size: int, **rest: Any) -> Any:
    _gather_shapes(x, w, hcom, world_size, **rest)
    group = begin("all_gather", (x, w, hcom, world_size))
    gathered = torch.cat(group.exchange_now([x.flatten()] * world_size)).view(-1, x.shape[1])
    product = _product(gathered, w, rest["bias"])
    return product, gathered if rest["gather_output"] else x.new_empty(0)


def _scatter_shapes(x: Tensor, w: Tensor, hcom: str, world_size: int, **rest: Any) -> Tensor:
    _check(_SCATTER, x, w, world_size, rest)
    _SCATTER.require(
        len(x) % world_size == 0, "The M-axis in input should be divisible by world_size"
    )
    _SCATTER.require(rest["reduce_op"] == "sum", "reduce_op must be 'sum'")
    # This revision of the page says so of the A5, and another of the A3.
    _SCATTER.require(
        len(x) * w.shape[1] * x.itemsize <= 16 * _BLOCK_BYTES,
        "it reduces at most 16 x 256 MB",
        on=[A3, A5],
    )
    return x.new_empty(len(x) // world_size, w.shape[1])


def _scatter(x: Tensor, w: Tensor, hcom: str, world_size: int, **rest: Any) -> Tensor:
    _scatter_shapes(x, w, hcom, world_size, **rest)
    group = begin("reduce_scatter", (x, w, hcom, world_size))
    shares = group.exchange_now(_product(x, w, rest["bias"]).view(world_size, -1).unbind())
    return torch.stack(shares).sum(0).view(-1, w.shape[1])


_QUANTISED = "Tensor? bias=None, Tensor? x1_scale=None, Tensor? x2_scale=None"
_MODE = "int comm_turn=0, ScalarType? output_dtype=None, str? comm_mode=None"
define(
    "npu_all_gather_base_mm(Tensor input, Tensor x2, str hcom, int world_size, *, "
    f"{_QUANTISED}, int gather_index=0, bool gather_output=True, {_MODE}) -> (Tensor, Tensor)",
    _gather,
    shapes=_gather_shapes,
    flops=lambda call: 2 * call.input.numel() * call.world_size * call.x2.shape[1],
)
define(
    "npu_mm_reduce_scatter_base(Tensor input, Tensor x2, str hcom, int world_size, *, "
    f'str reduce_op="sum", {_QUANTISED}, {_MODE}) -> Tensor',
    _scatter,
    shapes=_scatter_shapes,
    flops=lambda call: 2 * call.input.numel() * call.x2.shape[1],
)
