"""A replayed route may name an expert twice, as those of padding tokens do. The token then goes
there once, but from 0.17 the all-to-all dispatcher still makes room for top-k rows a token, and
fails on the sizes. With replay on, it counts the rows, as the `token_permute` patch always does.

Retire it when Megatron's dispatcher counts replayed routes.
"""

from npu_adapter.patching.patch import Patch, Target
from npu_adapter.patching.wrap import around

PATCH = Patch(
    "router_replay",
    "Dispatches replayed routes that name an expert twice.",
    [
        Target(
            "megatron.core.transformer.moe.token_dispatcher:MoEAlltoAllTokenDispatcher.preprocess",
            around(f"{__name__}.logic:preprocess"),
            parameters=["self", "routing_map"],
            since="0.17",
            shared=True,
        )
    ],
    feature=[f"{__name__}.logic:count_rows"],
)
