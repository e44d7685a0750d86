"""With a padding mask, the expert bias raises, or masks experts in place of tokens. And the
balancing loss of a micro-batch of nothing but padding is NaN.
"""

from typing import Any

from npu_adapter.patching import Fix, Original, Patch, Target, around, bind

_MOE = "megatron.core.transformer.moe"

PATCH = Patch(
    "moe_padding_mask",
    "Leaves padding out of the routers' counts.",
    [
        Target(
            f"{_MOE}.router:TopKRouter._apply_expert_bias(self, routing_map, padding_mask)",
            around(f"{__name__}:apply_expert_bias"),
        ),
        Target(
            f"{_MOE}.moe_utils:switch_load_balancing_loss_func"
            "(probs, tokens_per_expert, total_num_tokens, ...)",
            around(f"{__name__}:balance_without_tokens"),
        ),
    ],
    since="0.16",
    until="0.19",
    fix=Fix(
        ["#6114"],
        "With a padding mask, the expert bias counts the wrong tokens, and a micro-batch of "
        "padding gives NaN.",
    ),
)


def apply_expert_bias(
    original: Original, self: Any, routing_map: Any, padding_mask: Any = None
) -> None:
    """Megatron lines the mask of the tokens up with the experts."""
    original(self, routing_map, None if padding_mask is None else padding_mask.reshape(-1, 1))


def balance_without_tokens(original: Original, *args: Any, **kwargs: Any) -> Any:
    import torch

    call = bind(original, args, kwargs)
    if isinstance(count := call.arguments["total_num_tokens"], torch.Tensor):
        call.arguments["total_num_tokens"] = torch.where(count > 0, count, 1)
    return original(*call.args, **call.kwargs)
