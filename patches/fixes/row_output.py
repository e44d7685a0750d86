"""A sequential expert adds its last bias in place, to the result of a row-parallel linear. Where
that linear's reduction returns its own input, autograd forbids this, so Megatron's defaults for an
MoE model fail on one rank. So does a hook that changes the result in place, which
TransformerEngine's linear allows. The reductions now return an alias.

Retire it when they no longer return their input.
"""

from npu_adapter.patching import Fix, Patch, Target, deferred

PATCH = Patch(
    "row_output",
    "Lets a row-parallel linear's result be changed in place, as sequential experts' biases do.",
    [
        Target(
            f"megatron.core.tensor_parallel.mappings:{reduction}.forward(ctx, input_, ...)",
            deferred("npu_adapter.mcore.layers.hooks:not_a_view"),
            shared=True,
        )
        for reduction in (
            "_ReduceFromModelParallelRegion",
            "_ReduceScatterToSequenceParallelRegion",
        )
    ],
    fix=Fix([], None),
)
