"""Without ``moe_router_dtype``, the router rounds its scores to 16 bits before it picks the best.
Different logits then tie, and in bf16 a sigmoid of anything above 6.3 is 1.
"""

from typing import Any

from npu_adapter.patching import Fix, Original, Patch, Target, around, bind

_UTILS = "megatron.core.transformer.moe.moe_utils"
_in_fp32 = around(f"{__name__}:choose_in_fp32")

PATCH = Patch(
    "moe_routing_scores",
    "Picks experts by fp32 scores.",
    [
        Target(f"{_UTILS}:topk_softmax_with_capacity(logits, ...)", _in_fp32, until="0.13"),
        Target(
            f"{_UTILS}:topk_routing_with_score_function(logits, ...)",
            _in_fp32,
            since="0.14",
            until="0.17",
        ),
    ],
    fix=Fix(["#3673"], "Sigmoid and pre-softmax scores tie in 16 bits."),
)


def choose_in_fp32(original: Original, logits: Any, *args: Any, **kwargs: Any) -> Any:
    given = bind(original, (logits, *args), kwargs).arguments
    picks_by_logits = given["score_function"] == "softmax" and not given["use_pre_softmax"]
    if picks_by_logits or logits.dtype.itemsize > 2:
        return original(logits, *args, **kwargs)
    weights, *rest = original(logits.float(), *args, **kwargs)
    return weights.to(logits.dtype), *rest
