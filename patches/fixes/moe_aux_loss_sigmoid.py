"""The balancing loss takes a softmax in fp32, but a sigmoid in 16 bits, where the best tie."""

from typing import Any

from npu_adapter.patching import Fix, Original, Patch, Target, around

_UTILS = "megatron.core.transformer.moe.moe_utils"

PATCH = Patch(
    "moe_aux_loss_sigmoid",
    "Takes the balancing loss's sigmoid in fp32.",
    [
        Target(
            f"{_UTILS}:compute_routing_scores_for_aux_loss(logits, ...)",
            around(f"{__name__}:scores_in_fp32"),
            since="0.14",
            until="0.16",
        )
    ],
    fix=Fix(["#2765"], "The balancing loss's sigmoid is rounded to 16 bits."),
)


def scores_in_fp32(original: Original, logits: Any, *args: Any, **kwargs: Any) -> Any:
    return original(logits.float(), *args, **kwargs)
