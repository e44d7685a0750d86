"""Once its weight is frozen, Megatron's column-parallel linear gives its bias no gradient, so
training biases alone leaves that one as it is. With ``defer_embedding_wgrad_compute`` it fails an
assertion. TransformerEngine's linears do neither, and ours are built on Megatron's.

Retire it when ``LinearWithFrozenWeight`` returns the bias's gradient.
"""

from npu_adapter.patching.patch import Patch, Target
from npu_adapter.patching.wrap import around

PATCH = Patch(
    "frozen_linear",
    "Trains the bias of a linear whose weight is frozen.",
    [
        Target(
            "megatron.core.tensor_parallel.layers:linear_with_frozen_weight",
            around("npu_adapter.mcore.layers.linear_fixes:with_frozen_weight"),
            parameters=["input", "weight", "bias", ...],
            shared=True,
        )
    ],
)
