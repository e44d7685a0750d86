"""mcore-bridge's LoRA on our layers."""

from __future__ import annotations

import functools
import types
from collections.abc import Callable
from typing import Any

from torch import Tensor

from npu_adapter.mcore.options.host_te import has_transformer_engine
from npu_adapter.ops.grouped_matmul import grouped_matmul


def only_with_transformer_engine(original: Callable[[], None]) -> None:
    if has_transformer_engine():
        original()


def with_the_layers_norm_output(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """Take the branch for TransformerEngine. The one for MindSpeed computes each norm twice."""
    return _as_off_the_npu(original)(*args, **kwargs)


@functools.cache
def _as_off_the_npu(function: Any) -> Callable[..., Any]:
    # A copy with its own globals: the module's other functions must still see the NPU.
    names = {**function.__globals__, "is_torch_npu_available": lambda: False}
    return types.FunctionType(
        function.__code__, names, function.__name__, function.__defaults__, function.__closure__
    )


def counted_in_the_gradient_norm(
    original: Callable[..., None], adapter: Any, *args: Any, **kwargs: Any
) -> None:
    """Megatron counts an unmarked parameter on the first tensor-parallel rank only.

    The other ranks hold other experts, or other shards of the optimizer's state.
    """
    from megatron.core.tensor_parallel import set_tensor_model_parallel_attributes

    original(adapter, *args, **kwargs)
    for parameter in adapter.parameters() if adapter.is_expert else ():
        set_tensor_model_parallel_attributes(parameter, True, 0, 1)


def grouped_lora(
    original: Callable[..., Any], adapter: Any, x: Tensor, m_splits: Any
) -> tuple[Tensor, None]:
    """Its own call of the kernel fails in fp32, without tokens, and with over 128 experts."""
    if adapter.use_bias or x.dim() != 2:
        return original(adapter, x, m_splits)
    weights = [getattr(adapter, f"weight{expert}").mT for expert in range(adapter.num_gemms)]
    counts = m_splits.tolist() if isinstance(m_splits, Tensor) else m_splits
    return grouped_matmul(x, weights, counts), None
