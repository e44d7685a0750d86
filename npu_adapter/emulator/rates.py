"""What each chip computes and moves in a second. docs/plan.md has the sources."""

from __future__ import annotations

from collections.abc import Mapping
from typing import NamedTuple


class ChipRates(NamedTuple):
    #: By the name of the operands' dtype.
    matmul_flops: Mapping[str, float]
    memory_bytes: float

    def matmul_seconds(self, flops: float, dtype: str) -> float:
        return flops / self.matmul_flops.get(dtype, self.matmul_flops["bfloat16"])


_A2 = ChipRates({"bfloat16": 315e12, "float16": 315e12, "float32": 84.5e12}, memory_bytes=1.4e12)
#: By family. Only A2 has published measurements.
CHIP_RATES = {"A2": _A2, "A3": _A2, "A5": _A2}
