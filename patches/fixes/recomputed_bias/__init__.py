"""With ``--recompute-modules mlp``, the function that Megatron recomputes returns its last bias,
the parameter itself. Autograd makes that parameter an output of the recomputation, whose backward
pass then reaches itself and never ends.

Retire it when Megatron's checkpoint function returns a copy.
"""

from npu_adapter.patching.patch import Patch, Target
from npu_adapter.patching.wrap import around

PATCH = Patch(
    "recomputed_bias",
    "Lets an MLP with biases be recomputed.",
    [
        Target(
            f"megatron.core.{module}:CheckpointFunction.forward",
            around(f"{__name__}.logic:forward"),
            parameters=["ctx", "run_function", ...],
            since=since,
            until=until,
            shared=True,
        )
        for module, since, until in [
            ("tensor_parallel.random", None, "0.20"),
            ("activation_policy.recompute.checkpointing", "0.21", None),
        ]
    ],
)
