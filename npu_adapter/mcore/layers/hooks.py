"""Users' hooks: whether one would see what a fast path does differently, and what it may change."""

from __future__ import annotations

import functools
from collections.abc import Iterable
from typing import Any

from torch import Tensor, nn

from npu_adapter.patching.in_call import Original
from npu_adapter.torch_compat import forward_hooks

# Their hooks gather weights or count, and keep no activation. They may be on every module.
_NOT_USERS = ("megatron.core.distributed.", "torch.", "npu_adapter.")


def are_watched(modules: Iterable[nn.Module]) -> bool:
    hooks = list(forward_hooks(modules))
    return bool(hooks) and not all(_origin(hook).startswith(_NOT_USERS) for hook in hooks)


def _origin(hook: Any) -> str:
    function = hook.func if isinstance(hook, functools.partial) else hook
    return getattr(function, "__module__", None) or ""


def not_a_view(original: Original) -> Original:
    """Autograd forbids changing a function's result in place if it is the function's input."""

    @functools.wraps(original)
    def forward(*args: Any, **kwargs: Any) -> Tensor:
        return original(*args, **kwargs).detach()

    return forward
