"""Megatron sorts tokens by expert with a chain of index operations, and its fused form needs
TransformerEngine. The NPU's kernels serve with ``moe_permute_fusion`` on or off. The dispatchers
make the host wait once in a layer.

Retire it when Megatron lets a backend supply the permutation.
"""

from npu_adapter.mcore.options.conditions import WITHOUT_TE
from npu_adapter.mcore.options.declarations import Accepts, SpeedOnly
from npu_adapter.patching import Patch, Target, around, deferred

_MODULE = "megatron.core.transformer.moe.moe_utils"
_ALL_TO_ALL = "megatron.core.transformer.moe.token_dispatcher:MoEAlltoAllTokenDispatcher"
_ALL_GATHER = "megatron.core.transformer.moe.token_dispatcher:MoEAllGatherTokenDispatcher"

PATCH = Patch(
    "token_permute",
    "Sorts tokens by expert and back on the NPU's kernels, with one wait for the host.",
    [
        Target(
            f"{_MODULE}:permute(tokens, routing_map, probs, num_out_tokens, fused, ...)",
            around(f"{__name__}.logic:permute"),
        ),
        Target(
            f"{_MODULE}:unpermute(permuted_tokens, sorted_indices, restore_shape, probs, ...)",
            around(f"{__name__}.logic:unpermute"),
        ),
        Target(
            f"{_MODULE}:sort_chunks_by_idxs(input, split_sizes, sorted_idxs, probs, fused, ...)",
            around(f"{__name__}.logic:sort_chunks_by_idxs"),
        ),
        Target(
            f"{_MODULE}:apply_router_token_dropping(routing_probs, routing_map, ...)",
            around(f"{__name__}.logic:apply_router_token_dropping"),
            since="0.14",
        ),
        # Rows that are in order are not copied, and a hook may change them in place.
        Target(
            "megatron.core.tensor_parallel.mappings:_AllToAll.forward(ctx, group, input, ...)",
            deferred("npu_adapter.mcore.layers.hooks:not_a_view"),
            shared=True,
        ),
        Target(
            f"{_ALL_TO_ALL}.__init__(self, num_local_experts, local_expert_indices, config, ...)",
            around(f"{__name__}.token_dispatch:init_all_to_all"),
        ),
        Target(
            f"{_ALL_TO_ALL}._maybe_dtoh_and_synchronize(self, point, ...)",
            around(f"{__name__}.token_dispatch:copy_sizes_and_wait"),
        ),
        Target(
            f"{_ALL_GATHER}.dispatch_postprocess(self, hidden_states, probs)",
            around(f"{__name__}.token_dispatch:sort_gathered"),
            since="0.13",
        ),
    ],
    options=[Accepts("moe_permute_fusion")],
    operators=[
        "npu_moe_token_permute_with_routing_map",
        "npu_moe_token_permute_with_routing_map_grad",
        "npu_moe_token_permute",
        "npu_moe_token_unpermute",
    ],
    when_off=[SpeedOnly("moe_permute_fusion", "it sorts in plain torch", only_if=WITHOUT_TE)],
)
