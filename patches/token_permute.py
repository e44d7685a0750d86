"""Megatron sorts tokens by expert with a chain of index operations, and its fused form needs
TransformerEngine. The NPU's kernels serve with ``moe_permute_fusion`` on or off; what they cannot
serve takes Megatron's unfused route.

Retire it when Megatron lets a backend supply the permutation.
"""

from npu_adapter.mcore.options.declarations import Accepts
from npu_adapter.patching.patch import Patch, Target
from npu_adapter.patching.wrap import around

_MODULE = "megatron.core.transformer.moe.moe_utils"

PATCH = Patch(
    "token_permute",
    "Sorts tokens by expert and back on npu_moe_token_permute and npu_moe_token_unpermute.",
    [
        Target(
            f"{_MODULE}:permute",
            around("npu_adapter.mcore.layers.token_permute:permute"),
            parameters=["tokens", "routing_map", "probs", "num_out_tokens", "fused", ...],
        ),
        Target(
            f"{_MODULE}:unpermute",
            around("npu_adapter.mcore.layers.token_permute:unpermute"),
            parameters=["permuted_tokens", "sorted_indices", "restore_shape", "probs", ...],
        ),
        Target(
            f"{_MODULE}:sort_chunks_by_idxs",
            around("npu_adapter.mcore.layers.token_permute:sort_chunks_by_idxs"),
            parameters=["input", "split_sizes", "sorted_idxs", "probs", "fused", ...],
        ),
    ],
    options=[Accepts("moe_permute_fusion")],
    operators=["npu_moe_token_permute", "npu_moe_token_unpermute"],
)
