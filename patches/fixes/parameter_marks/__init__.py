"""Megatron reads from a parameter's attributes how to reduce its gradient, and gets some wrong.

- Until 0.17 a weight is marked as split only while it is initialised. Weight converters set
  ``perform_initialization=False``, and the gradient norm then misses all ranks but the first.
- Until 0.18 experts are reduced as dense layers unless there is expert parallelism, so with a
  tensor parallel size of their own their replicas drift apart. The norm misses their last biases.
- Until 0.20 the norm counts only the first rank's attention sinks.
- A sequential expert's last bias is summed over tensor-parallel ranks that hold other experts.
- ``to_empty`` and ``load_state_dict(assign=True)`` make new parameters without the attributes.

Retire it when Megatron derives the attributes from how a parameter is sharded.
"""

from npu_adapter.patching import Fix, Patch, Target, around

_LAYERS = "megatron.core.tensor_parallel.layers"

PATCH = Patch(
    "parameter_marks",
    "Reduces each gradient, and counts it in the norm, as its parameter is sharded.",
    [
        Target(
            f"{_LAYERS}:VocabParallelEmbedding.__init__(self, ...)",
            around(f"{__name__}.logic:init_embedding"),
            until="0.17",
        ),
        Target(
            f"{_LAYERS}:ColumnParallelLinear.__init__(self, ...)",
            around(f"{__name__}.logic:init_column"),
            until="0.18",
        ),
        Target(
            f"{_LAYERS}:RowParallelLinear.__init__(self, ...)", around(f"{__name__}.logic:init_row")
        ),
        Target(
            "megatron.core.transformer.dot_product_attention:"
            "DotProductAttention.__init__(self, ...)",
            around(f"{__name__}.logic:init_attention"),
            since="0.15",
            until="0.20",
        ),
        Target(
            "megatron.core.transformer.moe.experts:GroupedMLP.__init__(self, ...)",
            around(f"{__name__}.logic:init_legacy_experts"),
            until="0.16",
        ),
        *(
            Target(
                f"megatron.core.transformer.module:MegatronModule.{method}(self, ...)",
                around(f"{__name__}.logic:keeping_marks"),
            )
            for method in ("_apply", "load_state_dict")
        ),
    ],
    shared=True,
    after=["swiglu", "embedding", "attention", "context_parallel"],
    feature=[f"{__name__}.logic:init_row"],
    fix=Fix(
        ["#4084"],
        "The gradient norm misses uninitialised weights, sinks and experts' biases under TP. "
        "Experts with their own TP size drift apart.",
    ),
)
