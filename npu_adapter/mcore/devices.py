"""Megatron's own queries about the device."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch

from npu_adapter.translation.cuda_namespace import CAPABILITY


def get_device_arch_version() -> int:
    return CAPABILITY[0]


def get_device(original: Callable[..., Any], local_rank: int | None = None) -> Any:
    # The config also covers a group made with no backend named, or with one per device.
    if "npu:hccl" not in torch.distributed.get_backend_config():
        return original(local_rank)
    return torch.device("npu" if local_rank is None else f"npu:{local_rank}")
