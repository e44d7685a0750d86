"""With ``--recompute-modules mlp``, the function that Megatron recomputes returns its last bias,
the parameter itself. Autograd makes that parameter an output of the recomputation, whose backward
pass then reaches itself and never ends.

Retire it when Megatron's checkpoint function returns a copy.
"""

from typing import Any

from npu_adapter.patching import Fix, Original, Patch, Target, around

PATCH = Patch(
    "recomputed_bias",
    "Lets an MLP with biases be recomputed.",
    [
        Target(
            "<recomputation>:CheckpointFunction.forward(ctx, run_function, ...)",
            around(f"{__name__}:forward"),
            shared=True,
        )
    ],
    fix=Fix([], None),
)


def forward(original: Original, ctx: Any, run_function: Any, *args: Any) -> Any:
    from torch import nn

    def run(*inputs: Any) -> Any:
        outputs = run_function(*inputs)
        if not isinstance(outputs, tuple):
            return outputs
        return tuple(x.clone() if isinstance(x, nn.Parameter) else x for x in outputs)

    return original(ctx, run, *args)
