"""The emulator's ``torch_npu``. It is imported under that name, and operators/ adds to it."""

import torch

from . import _C, distributed, npu, profiler, utils

__all__ = ["_C", "distributed", "npu", "profiler", "utils"]
__version__ = torch.__version__.partition("+")[0]
