"""The classes through which Megatron builds a norm. Each is only called, and has no instances."""

from __future__ import annotations

import sys
from collections.abc import Callable
from typing import Any

from torch import nn

from npu_adapter.mcore.te.extra_state import with_extra_state
from npu_adapter.mcore.te.initialization import placement
from npu_adapter.mcore.te.norm import build_norm

# Further arguments are hints for NVIDIA's kernels, which upstream's torch norm ignores too.
# has_residual, for one, permits a fusion; a norm that returns one tensor is always right.


def new_torch_norm(
    cls: type, config: Any, hidden_size: int, eps: float = 1e-5, *_: Any, **__: Any
) -> nn.Module:
    return build_norm(config, hidden_size, eps)


def new_te_norm(
    original: Callable[..., nn.Module], cls: type, *args: Any, **kwargs: Any
) -> nn.Module:
    if sys.modules[original.__module__].HAVE_TE:
        return original(cls, *args, **kwargs)
    return _placed_norm(*args, **kwargs)


def _placed_norm(config: Any, hidden_size: int, eps: float = 1e-5, *_: Any, **__: Any) -> nn.Module:
    return build_norm(config, hidden_size, eps, **placement(config))


def apex_norm_class(original: type) -> type:
    # Megatron picks it whenever a package named apex imports, and Ascend's has no such kernel.
    members = {"__new__": new_torch_norm, "__module__": original.__module__}
    return type(original.__name__, (original,), members)


class _WithExtraState(type):
    def __call__(cls, *args: Any, **kwargs: Any) -> nn.Module:
        return with_extra_state(_placed_norm(*args, **kwargs))


def te_norm_class(original: type) -> type:
    """``TENorm`` under the TransformerEngine spec, whose norms save an ``_extra_state``."""
    return _WithExtraState(original.__name__, (original,), {"__module__": original.__module__})
