"""What ms-swift's arguments ask about NVIDIA's packages."""

from __future__ import annotations

from collections.abc import Callable
from types import ModuleType
from typing import Any

from npu_adapter import log
from npu_adapter.translation.stand_ins import module


def apex() -> ModuleType:
    """ms-swift imports it only to learn whether Megatron can fuse gradient accumulation."""
    from megatron.core.tensor_parallel import layers

    if not layers._grad_accum_fusion_available:
        raise ModuleNotFoundError("No module named 'apex'", name="apex")
    return module("apex")


def any_flash_attention(original: Callable[[Any], None], arguments: Any) -> None:
    if arguments.attention_backend in ("flash_2", "flash_3", "flash_4"):
        if log.is_rank_zero():
            log.warn_once(
                f"--attention_backend {arguments.attention_backend} names one of NVIDIA's kernels. "
                "The NPU's fused attention runs instead."
            )
        arguments.attention_backend = "flash"
    original(arguments)
