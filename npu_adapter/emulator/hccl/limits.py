"""What HCCL refuses on A2 and A3 chips."""

from __future__ import annotations

from collections.abc import Collection, Sequence
from typing import Any

import torch
from torch import Tensor

from npu_adapter.emulator.operators.definition import FLOATS, require

SCATTER_REDUCED = {*FLOATS, torch.int8, torch.int16, torch.int32, torch.int64}
REDUCED = {*SCATTER_REDUCED, torch.bool, torch.uint8}
MOVED = {
    *REDUCED,
    *(torch.uint16, torch.uint32, torch.uint64),
    *(torch.float64, torch.float8_e4m3fn, torch.float8_e5m2),
}


def only(tensors: Sequence[Tensor]) -> Tensor:
    require(len(tensors) == 1, "HCCL takes one tensor per process")
    return tensors[0]


def check(
    kind: str, dtypes: Collection[torch.dtype], *tensors: Tensor, dense_is_enough: bool = False
) -> None:
    require(tensors, "Tensor list must be nonempty")
    for tensor in tensors:
        require(tensor.device.type == "npu", "Tensors must be NPU and dense")
        require(tensor.device == tensors[0].device, "Tensors must be on same NPU device")
        require(tensor.dtype == tensors[0].dtype, "Tensors must have identical type")
        require(tensor.dtype in dtypes, f"HCCL {kind}: Unsupported data type {tensor.dtype}")
        if not tensor.is_contiguous():
            require(dense_is_enough, "Tensors must be contiguous")
            by_stride = sorted(range(tensor.dim()), key=tensor.stride, reverse=True)
            require(
                tensor.permute(by_stride).is_contiguous(),
                "Tensors must be non-overlapping and dense",
            )


def check_reduction(op: Any, dtype: torch.dtype) -> None:
    name = op.op.name
    require(name not in ("BAND", "BOR", "BXOR"), f"Cannot use ReduceOp.{name} with HCCL")
    if name == "PRODUCT":
        require(dtype not in (torch.bfloat16, torch.int16), f"HCCL has no PRODUCT of {dtype}")
    if name in ("AVG", "PREMUL_SUM"):
        require(dtype in FLOATS, f"Cannot use ReduceOp.{name} on {dtype} with HCCL")
