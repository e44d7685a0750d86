"""Multi-token prediction with full recomputation ends in a TypeError: up to 0.17 for packed
batches, whose parameters are saved as if they were a tensor, and on 0.18 for any batch, since the
padding mask is passed to a function that does not take it.

Retire it with Megatron 0.18.
"""

from npu_adapter.patching.patch import Patch, Target
from npu_adapter.patching.wrap import around

_FORWARD = (
    "megatron.core.transformer.multi_token_prediction:"
    "MultiTokenPredictionLayer._checkpointed_forward"
)

PATCH = Patch(
    "mtp_recompute",
    "Lets multi-token prediction run with full recomputation on Megatron 0.14 to 0.18.",
    [
        Target(
            _FORWARD,
            around(f"{__name__}.logic:saving_only_tensors"),
            parameters=["self", "forward_func", ...],
            since="0.14",
            until="0.17",
        ),
        Target(
            _FORWARD,
            around(f"{__name__}.logic:with_padding_mask"),
            parameters=["self", "hidden_states", "decoder_input", ...],
            since="0.18",
            until="0.18",
        ),
    ],
)
