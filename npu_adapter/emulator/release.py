"""The emulator mirrors torch_npu 2.13, and on torch 2.10 what 2.10.0.post7 does differently."""

import torch

IS_2_10 = torch.__version__.startswith("2.10.")
