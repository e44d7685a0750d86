"""With ``masked_softmax_fusion``, which training sets by default, Megatron's own attention imports
Apex's CUDA extensions in its first half-precision forward pass. Here the flag means
``npu_scaled_masked_softmax``. Fused attention has no separate softmax, so this serves
``attention_backend=local``, runs without the attention patch, and models with their own attention.

Retire it when Megatron checks for those extensions before it uses them.
"""

from npu_adapter.mcore.options.declarations import SpeedOnly
from npu_adapter.patching import Patch, Target, around

PATCH = Patch(
    "masked_softmax",
    "Runs masked_softmax_fusion on npu_scaled_masked_softmax.",
    [
        Target(
            "megatron.core.fusions.fused_softmax:"
            "FusedScaleMaskSoftmax.forward(self, input, mask, ...)",
            around(f"{__name__}.logic:forward"),
        )
    ],
    operators=["npu_scaled_masked_softmax", "npu_scaled_masked_softmax_backward"],
    when_off=[SpeedOnly("masked_softmax_fusion", "torch's softmax runs")],
)
