"""Apex's weight-gradient extension, where Megatron imports it inside a function."""

from __future__ import annotations

import sys
from collections.abc import Callable
from typing import Any

from npu_adapter.patching.in_call import swapped


def with_the_extension(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    from megatron.core.tensor_parallel.layers import fused_weight_gradient_mlp_cuda

    # Outside this call nobody is to find one.
    with swapped(sys.modules, fused_weight_gradient_mlp_cuda=fused_weight_gradient_mlp_cuda):
        return original(*args, **kwargs)
