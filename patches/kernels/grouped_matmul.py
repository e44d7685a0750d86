"""``moe_grouped_gemm`` under the local spec needs NVIDIA's grouped_gemm package up to 0.16, and
from 0.17 silently runs one matmul for each expert. Both get ``npu_grouped_matmul``. The loop
over the experts that adds their output biases becomes one matmul too.

Retire it when torch's own grouped matmul has an NPU kernel and Megatron calls that.
"""

from __future__ import annotations

from typing import Any

from npu_adapter.patching import Original, Patch, Target, around, provides, returning

_PACKAGE_SEAM = "megatron.core.transformer.moe.grouped_gemm_util"


def apply_bias(original: Original, *args: Any) -> Any:
    """A static method until 0.20."""
    output, biases, counts, probabilities = args[-4:]
    if not isinstance(biases, list | tuple) or not isinstance(counts, list | tuple):
        return original(*args)
    from npu_adapter.ops.expert_bias import add_expert_bias

    rows = output.view(-1, output.shape[-1])
    return add_expert_bias(rows, biases, counts, probabilities).view(output.shape)


PATCH = Patch(
    "grouped_matmul",
    "Runs the matmuls of all local experts in one launch of npu_grouped_matmul.",
    [
        Target(
            f"{_PACKAGE_SEAM}:ops",
            provides(gmm="npu_adapter.mcore.layers.grouped_matmul:gmm"),
            until="0.16",
        ),
        Target(f"{_PACKAGE_SEAM}:grouped_gemm_is_available()", returning(True), until="0.16"),
        Target(
            "megatron.core.models.backends:"
            "LocalSpecProvider.grouped_mlp_modules(self, moe_use_grouped_gemm)",
            around("npu_adapter.mcore.layers.grouped_matmul:grouped_mlp_modules"),
            since="0.17",
        ),
        Target(
            "megatron.core.transformer.moe.experts:TEGroupedMLP._apply_bias",
            around(f"{__name__}:apply_bias"),
            since="0.15",
        ),
    ],
    operators=["npu_grouped_matmul"],
)
