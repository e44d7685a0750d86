"""What the TransformerEngine spec needs besides its layers."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any


class QuantizedTensor:
    """MLA tests each operand against this class, which is None without TransformerEngine."""


def final_norm_follows_layers(
    original: Callable[..., Any], config: Any, spec: Any, *args: Any, **kwargs: Any
) -> Any:
    from megatron.core.extensions import transformer_engine as extension

    block = original(config, spec, *args, **kwargs)
    attention = getattr(getattr(spec, "submodules", None), "self_attention", None)
    projection = getattr(getattr(attention, "submodules", None), "linear_proj", None)
    if projection is extension.TERowParallelLinear:
        block.layer_norm = extension.TENorm
    return block
