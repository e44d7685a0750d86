"""verl's offloads also free what the adapter holds. Both end by emptying the allocator's cache."""

from __future__ import annotations

from typing import Any

from npu_adapter.mcore.fp8.delayed import offload_tables
from npu_adapter.ops.device_cache import empty_device_caches
from npu_adapter.patching import Original


def without_tables(original: Original, models: Any, *args: Any, **kwargs: Any) -> Any:
    empty_device_caches()
    offload_tables()
    # Our cos and sin live as long as the angles that Megatron caches.
    for kind in {type(module) for model in models for module in model.modules()}:
        if clear := getattr(kind.forward, "cache_clear", None):
            clear()
    return original(models, *args, **kwargs)


def without_scales(original: Original, optimizers: Any, *args: Any, **kwargs: Any) -> Any:
    """verl moves the state that it knows by name, which leaves the scales of fp16 moments."""
    for outer in getattr(optimizers, "chained_optimizers", [optimizers]):
        if offload := getattr(outer.optimizer, "offload_scales", None):
            offload()
    return original(optimizers, *args, **kwargs)
