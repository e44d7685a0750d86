"""Once its weight is frozen, Megatron's column-parallel linear gives its bias no gradient, so
training biases alone leaves that one as it is. With ``defer_embedding_wgrad_compute`` it fails an
assertion. TransformerEngine's linears do neither, and ours are built on Megatron's.

Retire it when ``LinearWithFrozenWeight`` returns the bias's gradient.
"""

from typing import Any

from npu_adapter.patching import Fix, Original, Patch, Target, around, bind

PATCH = Patch(
    "frozen_linear",
    "Trains the bias of a linear whose weight is frozen.",
    [
        Target(
            "megatron.core.tensor_parallel.layers:"
            "linear_with_frozen_weight(input, weight, bias, ...)",
            around(f"{__name__}:with_frozen_weight"),
            shared=True,
        )
    ],
    fix=Fix([], "The bias of a frozen weight does not train, in Megatron's own linears."),
)


def with_frozen_weight(original: Original, *args: Any, **kwargs: Any) -> Any:
    call = bind(original, args, kwargs)
    given = call.arguments
    if given["grad_output_buffer"] is None:
        given["wgrad_deferral_limit"] = None  # Only the output layer defers, but all are told.
    bias = given["bias"]
    if bias is None or not bias.requires_grad:
        return original(*call.args, **call.kwargs)
    given["bias"] = None
    return original(*call.args, **call.kwargs) + bias
