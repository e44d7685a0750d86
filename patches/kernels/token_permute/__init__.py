"""Megatron sorts tokens by expert with a chain of index operations, and its fused form needs
TransformerEngine. The NPU's kernels serve with ``moe_permute_fusion`` on or off. The dispatchers
make the host wait once in a layer.

Retire it when Megatron lets a backend supply the permutation.
"""

from npu_adapter.mcore.options.declarations import Accepts
from npu_adapter.patching.patch import Patch, Target
from npu_adapter.patching.wrap import around

_MODULE = "megatron.core.transformer.moe.moe_utils"
_ALL_TO_ALL = "megatron.core.transformer.moe.token_dispatcher:MoEAlltoAllTokenDispatcher"
_ALL_GATHER = "megatron.core.transformer.moe.token_dispatcher:MoEAllGatherTokenDispatcher"

PATCH = Patch(
    "token_permute",
    "Sorts tokens by expert and back on the NPU's kernels, with one wait for the host.",
    [
        Target(
            f"{_MODULE}:permute",
            around(f"{__name__}.logic:permute"),
            parameters=["tokens", "routing_map", "probs", "num_out_tokens", "fused", ...],
        ),
        Target(
            f"{_MODULE}:unpermute",
            around(f"{__name__}.logic:unpermute"),
            parameters=["permuted_tokens", "sorted_indices", "restore_shape", "probs", ...],
        ),
        Target(
            f"{_MODULE}:sort_chunks_by_idxs",
            around(f"{__name__}.logic:sort_chunks_by_idxs"),
            parameters=["input", "split_sizes", "sorted_idxs", "probs", "fused", ...],
        ),
        Target(
            f"{_MODULE}:apply_router_token_dropping",
            around(f"{__name__}.logic:apply_router_token_dropping"),
            parameters=["routing_probs", "routing_map", ...],
            since="0.14",
        ),
        # Rows that are in order are not copied, and a hook may change them in place.
        Target(
            "megatron.core.tensor_parallel.mappings:_AllToAll.forward",
            around("npu_adapter.mcore.layers.linear_fixes:not_a_view"),
            parameters=["ctx", "group", "input", ...],
            shared=True,
        ),
        Target(
            f"{_ALL_TO_ALL}.__init__",
            around(f"{__name__}.token_dispatch:init_all_to_all"),
            parameters=["self", "num_local_experts", "local_expert_indices", "config", ...],
        ),
        Target(
            f"{_ALL_TO_ALL}._maybe_dtoh_and_synchronize",
            around(f"{__name__}.token_dispatch:copy_sizes_and_wait"),
            parameters=["self", "point", ...],
        ),
        Target(
            f"{_ALL_GATHER}.dispatch_postprocess",
            around(f"{__name__}.token_dispatch:sort_gathered"),
            parameters=["self", "hidden_states", "probs"],
            since="0.13",
        ),
    ],
    options=[Accepts("moe_permute_fusion")],
    operators=[
        "npu_moe_token_permute_with_routing_map",
        "npu_moe_token_permute",
        "npu_moe_token_unpermute",
    ],
)
