"""A replayed route may name an expert twice, as those of padding tokens do. The token then goes
there once, but from 0.17 the all-to-all dispatcher still makes room for top-k rows a token, and
fails on the sizes. With replay on, it counts the rows, as the `token_permute` patch always does.

Retire it when Megatron's dispatcher counts replayed routes.
"""

from typing import Any

from npu_adapter.patching import Fix, Original, Patch, Target, around

PATCH = Patch(
    "router_replay",
    "Dispatches replayed routes that name an expert twice.",
    [
        Target(
            "megatron.core.transformer.moe.token_dispatcher:"
            "MoEAlltoAllTokenDispatcher.preprocess(self, routing_map)",
            around(f"{__name__}:preprocess"),
            since="0.17",
            shared=True,
        )
    ],
    feature=[f"{__name__}:count_rows"],
    fix=Fix([], None),
)


def preprocess(original: Original, self: Any, routing_map: Any) -> Any:
    if not self.config.moe_enable_routing_replay or self.drop_and_pad:
        return original(self, routing_map)
    # The count is on the device, and the permutation needs it on the host.
    self._maybe_update_cuda_sync_point("before_permutation_1")
    tokens_per_expert = original(self, routing_map)
    self.num_out_tokens = count_rows(routing_map)
    return tokens_per_expert


def count_rows(routing_map: Any) -> Any:
    return routing_map.sum()
