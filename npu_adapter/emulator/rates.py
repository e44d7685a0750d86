"""What each chip computes and moves in a second. docs/plan.md has the sources."""

from __future__ import annotations

from collections.abc import Mapping
from typing import NamedTuple


class ChipRates(NamedTuple):
    #: By the name of the operands' dtype.
    matmul_flops: Mapping[str, float]
    memory_bytes: float
    origin: str

    def matmul_seconds(self, flops: float, dtype: str) -> float:
        return flops / self.matmul_flops.get(dtype, self.matmul_flops["bfloat16"])


_A2 = ChipRates(
    {"bfloat16": 315e12, "float16": 315e12, "float32": 84.5e12},
    memory_bytes=1.4e12,
    origin="a 910B2's: matmuls as a user measured them, and memory from CANN's platform file",
)
_A5 = ChipRates(
    {"float8_e4m3fn": 1e15, "float8_e5m2": 1e15, "bfloat16": 5e14, "float16": 5e14}
    | {"float32": 134e12},
    memory_bytes=4e12,
    origin="ANNOUNCED for the 950DT, not measured: 1 PFLOPS in FP8 and 4 TB/s. Assumed: half of "
    "that in bf16, and fp32 in an A2's proportion",
)
#: By family. Only A2 has published measurements.
CHIP_RATES = {"A2": _A2, "A3": _A2, "A5": _A5}
