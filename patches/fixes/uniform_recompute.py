"""Uniform recomputation runs past a stage's last layer if its last chunk is not full."""

from typing import Any

from npu_adapter.patching import Fix, Original, Patch, Target, around

_BLOCK = "megatron.core.transformer.transformer_block:TransformerBlock"

PATCH = Patch(
    "uniform_recompute",
    "Recomputes in chunks that do not divide a stage's layers.",
    [
        Target(
            f"{_BLOCK}._checkpointed_forward(self, hidden_states, ...)",
            around(f"{__name__}:recompute_in_chunks"),
            until="0.16",
        )
    ],
    fix=Fix(["#3562"], None),
)


def recompute_in_chunks(original: Original, self: Any, *args: Any, **kwargs: Any) -> Any:
    """The backward pass asks for the layers again, so the block keeps this lookup."""
    layers, config = self.layers, self.config
    if config.recompute_method == "uniform" and len(layers) % config.recompute_num_layers:
        self._get_layer = _LayerOrNone(layers)
    return original(self, *args, **kwargs)


class _LayerOrNone:
    def __init__(self, layers: Any) -> None:
        self.layers = layers

    def __call__(self, index: int) -> Any:
        return self.layers[index] if index < len(self.layers) else _NoLayer()


class _NoLayer:
    layer_number = 1

    def __call__(self, hidden_states: Any, context: Any, **unused: Any) -> Any:
        return hidden_states, context
