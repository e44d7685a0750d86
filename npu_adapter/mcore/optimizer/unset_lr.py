"""Builds torch's optimizers without a learning rate, as TransformerEngine's can be built."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from npu_adapter.patching.in_call import bind, swapped


def build(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    given = bind(original, args, kwargs).arguments
    if given["config"].lr is not None:
        return original(*args, **kwargs)
    unset = [group for group in given["param_groups"] or () if group.get("lr") is None]
    with swapped(given["config"], lr=0.0):
        built = original(*args, **kwargs)
    for group in unset:
        group["lr"] = None  # A step before anyone sets it then fails, where 0 would be silent.
    return built
