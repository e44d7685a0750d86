"""Builds torch's optimizers without a learning rate, as TransformerEngine's can be built."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from npu_adapter.patching.in_call import bind, swapped


def build(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    config = bind(original, args, kwargs).arguments["config"]
    if config.lr is not None:
        return original(*args, **kwargs)
    with swapped(config, lr=0.0):
        built = original(*args, **kwargs)
    inner = built[0] if isinstance(built, tuple) else built.optimizer
    for group in inner.param_groups if inner else ():
        # A step before anyone has set it then fails, where 0 would be silent.
        group["lr"] = group["lr"] or None
    return built
