"""Multi-token prediction with full recomputation ends in a TypeError: up to 0.17 for packed
batches, whose parameters are saved as if they were a tensor, and on 0.18 for any batch, since the
padding mask is passed to a function that does not take it.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

from npu_adapter.mcore.compat import takes
from npu_adapter.patching import Fix, Original, Overlay, Patch, Target, around

_FORWARD = (
    "megatron.core.transformer.multi_token_prediction:"
    "MultiTokenPredictionLayer._checkpointed_forward"
)

PATCH = Patch(
    "mtp_recompute",
    "Lets multi-token prediction run with full recomputation on Megatron 0.14 to 0.18.",
    [
        Target(
            f"{_FORWARD}(self, forward_func, ...)",
            around(f"{__name__}:saving_only_tensors"),
            since="0.14",
            until="0.17",
        ),
        Target(
            f"{_FORWARD}(self, hidden_states, decoder_input, ...)",
            around(f"{__name__}:with_padding_mask"),
            since="0.18",
            until="0.18",
        ),
    ],
    fix=Fix(["#4593"], None),
)


def saving_only_tensors(
    original: Original, self: Any, forward_func: Callable[..., Any], *args: Any, **kwargs: Any
) -> Any:
    from torch import Tensor

    names = [name for name, value in kwargs.items() if isinstance(value, Tensor)]
    others = {name: value for name, value in kwargs.items() if name not in names}
    positional = len(args)

    def forward(*saved: Any) -> Any:
        tensors = dict(zip(names, saved[positional:], strict=True))
        return forward_func(*saved[:positional], **tensors, **others)

    return original(self, forward, *args, *(kwargs[name] for name in names))


def with_padding_mask(original: Original, self: Any, *args: Any, **kwargs: Any) -> Any:
    if "padding_mask" in kwargs and not takes(original, "padding_mask"):
        # The layer as this micro-batch sees it, in the forward pass and when it is recomputed.
        layer = partial(self._proj_and_transformer_layer, padding_mask=kwargs.pop("padding_mask"))
        self = Overlay(self, _proj_and_transformer_layer=layer)
    return original(self, *args, **kwargs)
