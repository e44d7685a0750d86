"""On a pipeline's last stage, a tied output layer that accumulates in its matmul drops what
multi-token prediction's lookup adds to the table's gradient.

Retire it when Megatron marks that copy of the table as it marks the first.
"""

from typing import Any

from npu_adapter.patching import Fix, Original, Patch, Target, around

_EMBEDDING = "megatron.core.tensor_parallel.layers:VocabParallelEmbedding"

PATCH = Patch(
    "tied_embedding_gradient",
    "Keeps the lookup's share of a tied embedding's gradient.",
    [Target(f"{_EMBEDDING}.forward(self, ...)", around(f"{__name__}:look_up"), shared=True)],
    after=["embedding"],
    fix=Fix(
        [],
        "In a pipeline with fused accumulation, a tied table misses the gradient of multi-token "
        "prediction's lookup.",
    ),
)


def look_up(original: Original, self: Any, *args: Any, **kwargs: Any) -> Any:
    """A linear that adds to the same table's ``main_grad`` must leave autograd's share alone."""
    self.weight.zero_out_wgrad = True
    return original(self, *args, **kwargs)
