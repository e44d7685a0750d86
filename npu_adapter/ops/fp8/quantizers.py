"""The kernels that round to FP8. Their results are in the kernels' own layout."""

from __future__ import annotations

from collections.abc import Hashable
from typing import Any

import torch
import torch_npu
from torch import Tensor

from npu_adapter.ops.fallback import falls_back, missing
from npu_adapter.ops.fp8 import plain, references
from npu_adapter.ops.fp8.plain import BLOCK, Counts, Operand
from npu_adapter.ops.group_ends import group_ends, upload
from npu_adapter.ops.guard import Guarded, rounded

# cuBLAS's rule, which rounds a scale up. CANN's default rounds it down, and clips the block.
_ROUND_UP = 1
_MOST_GROUPS = 384
_GROUPED_MAX = "npu_quant_max with groups"


def _kind(x: Tensor, *how: Any) -> Hashable:
    others = (len(each) if isinstance(each, tuple | Tensor) else each for each in how)
    # Idle experts are left out of some calls, so their number changes from batch to batch.
    sizes = (rounded(each) if type(each) is int and each > 0 else each for each in others)
    return x.dtype, x.shape[:-2], rounded(x.shape[-2]), x.shape[-1], *sizes


def _launch_blocks(x: Tensor, dtype: torch.dtype, axis: int, block: int) -> Any:
    return torch_npu.npu_dynamic_mx_quant(
        x, axis=axis, dst_type=dtype, block_size=block, scale_alg=_ROUND_UP
    )


def _launch_both(x: Tensor, dtype: torch.dtype) -> Any:
    return torch_npu.npu_dynamic_mx_quant_with_dual_axis(x, dst_type=dtype, scale_alg=_ROUND_UP)


def _both_plainly(x: Tensor, dtype: torch.dtype) -> Any:
    return *plain.in_blocks(x, dtype, -1, BLOCK), *plain.in_blocks(x, dtype, -2, BLOCK)


def _launch_grouped(x: Tensor, dtype: torch.dtype, counts: Counts) -> Any:
    ends = group_ends(counts, x.device).int()
    return torch_npu.npu_grouped_dynamic_mx_quant(x, ends, dst_type=dtype, scale_alg=_ROUND_UP)


def _launch_scaled(x: Tensor, scale: Tensor, dtype: torch.dtype, counts: Counts) -> Any:
    ends = group_ends(counts, x.device) if len(counts) > 1 else None
    return torch_npu.npu_quant_max(x, scale, dst_dtype=dtype, group_list=ends)


_blocks = Guarded(
    "npu_dynamic_mx_quant", "fp8", _launch_blocks, plain.in_blocks, _kind, references.in_blocks
)
_both = Guarded(
    "npu_dynamic_mx_quant_with_dual_axis",
    "fp8",
    _launch_both,
    _both_plainly,
    _kind,
    references.in_both_blocks,
)
_grouped = Guarded(
    "npu_grouped_dynamic_mx_quant",
    "fp8",
    _launch_grouped,
    plain.in_grouped_blocks,
    _kind,
    references.in_grouped_blocks,
)
_scaled = Guarded("npu_quant_max", "fp8", _launch_scaled, plain.scaled, _kind, references.scaled)


def _route(kernel: Guarded, x: Tensor) -> Any:
    reason = "the input is float32" if x.dtype == torch.float32 else None
    return kernel.plain if falls_back(kernel.operator, reason) else kernel


def in_blocks(x: Tensor, dtype: torch.dtype, axis: int, block: int = BLOCK) -> Operand:
    """One exponent for each `block` values along `axis`, which is -1 or -2."""
    return Operand(*_route(_blocks, x)(x, dtype, axis, block))


def in_both_blocks(x: Tensor, dtype: torch.dtype) -> tuple[Operand, Operand]:
    """Along both axes, in one pass."""
    results = _route(_both, x)(x, dtype)
    return Operand(*results[:2]), Operand(*results[2:])


def in_grouped_blocks(x: Tensor, dtype: torch.dtype, counts: Counts) -> Operand:
    """Down the rows, with blocks that begin anew in each group."""
    return Operand(*_route(_grouped, x)(x, dtype, counts))


def scaled(x: Tensor, scale: Tensor, dtype: torch.dtype, counts: Counts) -> tuple[Tensor, Tensor]:
    """Each group's rows times its `scale`, in FP8, and their largest magnitude before that."""
    if all(counts):
        return _scaled_in_groups(x, scale, dtype, counts)
    # The kernel takes no empty group. The maximum of those is the zero behind the others'.
    used = [group for group, count in enumerate(counts) if count]
    places = {group: place for place, group in enumerate(used)}
    back = [places.get(group, len(used)) for group in range(len(counts))]
    chosen, spread = upload(used + back, x.device).split([len(used), len(back)])
    busy = tuple(filter(None, counts))
    data, amax = _scaled_in_groups(x, scale.index_select(0, chosen), dtype, busy)
    return data, torch.nn.functional.pad(amax, (0, 1)).index_select(0, spread)


def _scaled_in_groups(x: Tensor, scale: Tensor, dtype: torch.dtype, counts: Counts) -> Any:
    reason = None
    if len(counts) > _MOST_GROUPS:
        reason = f"more than {_MOST_GROUPS} local experts have tokens"
    elif len(counts) > 1 and _GROUPED_MAX in missing:
        reason = "this CANN does not have it for experts"
    if falls_back(_scaled.operator, reason):
        return plain.scaled(x, scale, dtype, counts)
    try:
        return _scaled(x, scale, dtype, counts)
    except RuntimeError as error:
        if "npu_grouped_quant_max" not in str(error):
            raise
    missing.add(_GROUPED_MAX)
    return _scaled_in_groups(x, scale, dtype, counts)
