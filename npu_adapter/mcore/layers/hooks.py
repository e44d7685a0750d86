"""Whether a user's hook would see what a fast path does differently."""

from __future__ import annotations

import functools
from collections.abc import Iterable
from typing import Any

from torch import nn

from npu_adapter.torch_compat import forward_hooks

# Their hooks gather weights or count, and keep no activation. They may be on every module.
_NOT_USERS = ("megatron.core.distributed.", "torch.", "npu_adapter.")


def are_watched(modules: Iterable[nn.Module]) -> bool:
    return not all(_origin(hook).startswith(_NOT_USERS) for hook in forward_hooks(modules))


def _origin(hook: Any) -> str:
    function = hook.func if isinstance(hook, functools.partial) else hook
    return getattr(function, "__module__", None) or ""
