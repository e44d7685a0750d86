"""The local spec's grouped experts."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

from torch import Tensor

from npu_adapter.ops.grouped_matmul import grouped_matmul


def gmm(x: Tensor, weights: Tensor, batch_sizes: Tensor, trans_b: bool = False) -> Tensor:
    """The one function of NVIDIA's grouped_gemm package that Megatron calls."""
    return grouped_matmul(x, weights.mT if trans_b else weights, batch_sizes.tolist())


def grouped_mlp_modules(original: Callable[..., Any], self: Any, moe_use_grouped_gemm: bool) -> Any:
    if not moe_use_grouped_gemm:
        return original(self, moe_use_grouped_gemm)
    from megatron.core.transformer.moe.experts import GroupedMLPSubmodules, TEGroupedMLP

    from npu_adapter.mcore.layers.experts import (
        TEColumnParallelGroupedLinear,
        TERowParallelGroupedLinear,
    )

    linears = GroupedMLPSubmodules(TEColumnParallelGroupedLinear, TERowParallelGroupedLinear)
    return functools.partial(TEGroupedMLP, submodules=linears)
