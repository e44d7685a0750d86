"""Megatron recomputes activations in a backward pass that runs only if an input needs a gradient.
So after a frozen embedding the recomputed layers get no gradient, and nothing says so. The same
holds for multi-token prediction after a frozen decoder.

Retire it when Megatron's recomputation looks at the parameters too.
"""

from typing import Any

from npu_adapter.patching import Fix, Original, Patch, Target, around, bind

PATCH = Patch(
    "frozen_inputs",
    "Trains recomputed layers whose input comes from frozen ones.",
    [
        Target(f"{block}.forward", around(f"{__name__}:forward"), shared=True)
        for block in (
            "megatron.core.transformer.transformer_block:TransformerBlock",
            "megatron.core.transformer.multi_token_prediction:MultiTokenPredictionBlock",
            "<HybridStack>",
        )
    ],
    fix=Fix([], "Recomputed layers after a frozen embedding do not train."),
)


def forward(original: Original, self: Any, *args: Any, **kwargs: Any) -> Any:
    import torch

    if not (self.config.recompute_granularity and self.training and torch.is_grad_enabled()):
        return original(self, *args, **kwargs)
    call = bind(original, (self, *args), kwargs)
    given = call.arguments["hidden_states"]
    is_frozen = isinstance(given, torch.Tensor) and not given.requires_grad
    if is_frozen and any(parameter.requires_grad for parameter in self.parameters()):
        call.arguments["hidden_states"] = given.detach().requires_grad_()
    return original(*call.args, **call.kwargs)
