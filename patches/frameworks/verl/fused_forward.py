"""The part of the output layer's job that verl's fused forward pass leaves out."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from megatron.core.models.gpt import GPTModel
from megatron.core.tensor_parallel import copy_to_tensor_model_parallel_region


def with_summed_gradient(original: Callable[..., None], model: Any) -> None:
    """Each rank's logits give a share of the hidden states' gradient. Upstream sums the shares only
    under sequence parallelism."""
    original(model)
    for gpt in model.modules():
        if isinstance(gpt, GPTModel) and gpt.post_process and not gpt.config.sequence_parallel:
            hooks = vars(gpt.decoder)
            if "_sums_gradient" not in hooks:
                hooks["_sums_gradient"] = gpt.decoder.register_forward_hook(_sum_in_backward)


def _sum_in_backward(decoder: Any, inputs: Any, output: Any) -> Any:
    if isinstance(output, tuple):
        return (copy_to_tensor_model_parallel_region(output[0]), *output[1:])
    return copy_to_tensor_model_parallel_region(output)
