"""Megatron recomputes activations in a backward pass that runs only if an input needs a gradient.
So after a frozen embedding the recomputed layers get no gradient, and nothing says so. The same
holds for multi-token prediction after a frozen decoder.

Retire it when Megatron's recomputation looks at the parameters too.
"""

from npu_adapter.patching.patch import Patch, Target
from npu_adapter.patching.wrap import around

PATCH = Patch(
    "frozen_inputs",
    "Trains recomputed layers whose input comes from frozen ones.",
    [
        Target(
            f"megatron.core.transformer.{path}.forward",
            around(f"{__name__}.logic:forward"),
            shared=True,
        )
        for path in (
            "transformer_block:TransformerBlock",
            "multi_token_prediction:MultiTokenPredictionBlock",
        )
    ],
)
