"""``moe_grouped_gemm`` under the local spec needs NVIDIA's grouped_gemm package up to 0.16, and
from 0.17 silently runs one matmul for each expert. Both get ``npu_grouped_matmul``.

Retire it when torch's own grouped matmul has an NPU kernel and Megatron calls that.
"""

import functools
import types
from typing import Any

from npu_adapter.patch import Patch, Target

_PACKAGE_SEAM = "megatron.core.transformer.moe.grouped_gemm_util"


def _gmm(x: Any, weights: Any, batch_sizes: Any, trans_b: bool = False) -> Any:
    from npu_adapter.ops.grouped_matmul import grouped_matmul

    return grouped_matmul(x, weights.mT if trans_b else weights, batch_sizes.tolist())


def _grouped_experts(original: Any) -> Any:
    @functools.wraps(original)
    def grouped_mlp_modules(self: Any, moe_use_grouped_gemm: bool) -> Any:
        if not moe_use_grouped_gemm:
            return original(self, moe_use_grouped_gemm)
        from megatron.core.transformer.moe.experts import GroupedMLPSubmodules, TEGroupedMLP

        from npu_adapter.layers.experts import ColumnParallelGroupedLinear, RowParallelGroupedLinear

        linears = GroupedMLPSubmodules(ColumnParallelGroupedLinear, RowParallelGroupedLinear)
        return functools.partial(TEGroupedMLP, submodules=linears)

    return grouped_mlp_modules


PATCH = Patch(
    "grouped_matmul",
    "Runs the matmuls of all local experts in one launch of npu_grouped_matmul.",
    [
        Target(f"{_PACKAGE_SEAM}:ops", lambda _: types.SimpleNamespace(gmm=_gmm), until="0.16"),
        Target(
            f"{_PACKAGE_SEAM}:grouped_gemm_is_available",
            lambda _: lambda: True,
            parameters=[],
            until="0.16",
        ),
        Target(
            "megatron.core.models.backends:LocalSpecProvider.grouped_mlp_modules",
            _grouped_experts,
            parameters=["self", "moe_use_grouped_gemm"],
            since="0.17",
        ),
    ],
)
