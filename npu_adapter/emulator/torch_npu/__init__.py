"""The emulator's ``torch_npu``. It is imported under that name, and operators/ adds to it."""

import torch

from . import _C, distributed, npu, profiler, utils

__all__ = ["_C", "distributed", "npu", "profiler", "utils"]
#: A number in CANN's table of types, and no dtype of torch's.
float8_e8m0fnu = 293
__version__ = torch.__version__.partition("+")[0]
