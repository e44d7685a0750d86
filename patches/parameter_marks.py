"""Megatron reads from a parameter's attributes how to reduce its gradient, and sets two wrongly.

Until 0.17 a weight is marked as split only while it is initialised. Weight converters set
``perform_initialization=False``, and the gradient norm then misses all ranks but the first. Until
0.18 experts are reduced as dense layers unless there is expert parallelism, so with a tensor
parallel size of their own their replicas drift apart.

Retire it with release 0.18.
"""

from npu_adapter.patching.patch import Patch, Target
from npu_adapter.patching.wrap import around

_LAYERS = "megatron.core.tensor_parallel.layers"

PATCH = Patch(
    "parameter_marks",
    "Marks uninitialised weights as split, and reduces experts over their own replicas.",
    [
        Target(
            f"{_LAYERS}:VocabParallelEmbedding.__init__",
            around("npu_adapter.mcore.layers.parameter_marks:init_embedding"),
            parameters=["self", ...],
            until="0.17",
            shared=True,
        ),
        *(
            Target(
                f"{_LAYERS}:{kind}ParallelLinear.__init__",
                around("npu_adapter.mcore.layers.parameter_marks:init_linear"),
                parameters=["self", ...],
                until="0.18",
                shared=True,
            )
            for kind in ("Column", "Row")
        ),
        Target(
            "megatron.core.transformer.moe.experts:GroupedMLP.__init__",
            around("npu_adapter.mcore.layers.parameter_marks:init_legacy_experts"),
            parameters=["self", ...],
            until="0.16",
            shared=True,
        ),
    ],
    after=["swiglu"],
    feature=["npu_adapter.mcore.layers.parameter_marks:init_linear"],
)
