"""``moe_grouped_gemm`` under the local spec needs NVIDIA's grouped_gemm package up to 0.16, and
from 0.17 silently runs one matmul for each expert. Both get ``npu_grouped_matmul``.

Retire it when torch's own grouped matmul has an NPU kernel and Megatron calls that.
"""

from npu_adapter.patching import Patch, Target, around, provides, returning

_PACKAGE_SEAM = "megatron.core.transformer.moe.grouped_gemm_util"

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
    ],
    operators=["npu_grouped_matmul"],
)
