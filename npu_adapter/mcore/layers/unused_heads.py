"""Finds the output weights that Megatron allocates and never uses."""

from collections.abc import Iterator
from typing import Any

_FLAGS = "share_embeddings_and_output_weights", "mtp_process", "output_layer"


def unused_heads(module: Any) -> Iterator[Any]:
    """A last stage with multi-token prediction ties its head to its own copy of the embedding."""
    for model in module.modules():
        if all(getattr(model, name, None) for name in _FLAGS):
            weight = getattr(model.output_layer, "weight", None)
            if weight is not None and weight is not model.shared_embedding_or_output_weight():
                yield weight
