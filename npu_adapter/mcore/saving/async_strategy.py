"""Chooses the writer of an asynchronous save."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NoReturn

from npu_adapter.errors import UnsupportedError


def get_async_strategy(
    original: Callable[..., Any], async_strategy: str = "nvrx", module: str | None = None
) -> Any:
    return original("mcore" if async_strategy == "nvrx" else async_strategy, module)


def refuse(original: Callable[..., Any], *args: Any, **kwargs: Any) -> NoReturn:
    raise UnsupportedError(
        "From Megatron 0.20, an asynchronous save needs nvidia-resiliency-ext, which does not "
        "run on an NPU. Save synchronously (drop --async-save, or async_sharded_save=True), or "
        "use Megatron 0.19 or earlier."
    )
