"""``torch.npu.FloatTensor`` and its siblings."""

from __future__ import annotations

import warnings
from typing import Any

import torch

_DTYPES = {
    "BFloat16Tensor": torch.bfloat16,
    "BoolTensor": torch.bool,
    "ByteTensor": torch.uint8,
    "CharTensor": torch.int8,
    "DoubleTensor": torch.float64,
    "FloatTensor": torch.float32,
    "HalfTensor": torch.float16,
    "IntTensor": torch.int32,
    "LongTensor": torch.int64,
    "ShortTensor": torch.int16,
}
__all__ = list(_DTYPES)


class _TensorType(type):
    dtype: torch.dtype
    is_npu = True
    is_sparse = False
    layout = torch.strided

    def __instancecheck__(cls, value: object) -> bool:
        return isinstance(value, torch.Tensor) and value.type() == cls.__name__

    def __call__(cls, *args: Any) -> torch.Tensor:
        warnings.warn(f"{cls.__name__} is deprecated. Use torch.tensor.", stacklevel=2)
        return torch.empty(0, dtype=cls.dtype, device="cpu").new(*args).to("npu")


# Tensor.type(cls) reads the class's full name.
globals().update(
    {name: _TensorType(f"torch.npu.{name}", (), {"dtype": d}) for name, d in _DTYPES.items()}
)
