"""Megatron's embedding, with its gradient added to ``main_grad`` by rows."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from npu_adapter.ops.embedding import embedding
from npu_adapter.ops.masked_writes import MaskedFills
from npu_adapter.patching.in_call import swapped

# On a parameter whose hook is ours: whether rows were added since that hook last ran.
_ROWS_ADDED = "rows_added_to_main_grad"


def forward(original: Callable[..., Any], self: Any, *args: Any, **kwargs: Any) -> Any:
    if not self.weight.is_npu:
        return original(self, *args, **kwargs)
    with _Lookups():
        return original(self, *args, **kwargs)


class _Lookups(MaskedFills):
    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        if func is torch.nn.functional.embedding and not _has_options(kwargs):
            tokens, weight = args
        elif func is Tensor.__getitem__:  # Under deterministic_mode.
            weight, tokens = args
        else:
            tokens = weight = None
        if hasattr(weight, _ROWS_ADDED) and weight.main_grad.dtype == torch.float32:
            return embedding(tokens, weight, _main_grad)
        return super().__torch_function__(func, types, args, kwargs)


def _has_options(options: dict[str, Any]) -> bool:
    return any(options[name] for name in ("max_norm", "scale_grad_by_freq", "sparse")) or (
        options["padding_idx"] is not None
    )


def _main_grad(weight: Any) -> Tensor:
    setattr(weight, _ROWS_ADDED, True)
    return weight.main_grad


def make_backward_post_hook(original: Callable[..., Any], self: Any, param: Any) -> Any:
    """Let the hook pass when the lookup was a weight's only use, and so left it no ``grad``.

    Megatron's linears set ``grad_added_to_main_grad`` for the whole step instead, which would drop
    what any other use of the table contributes.
    """
    hook = original(self, param)
    is_table = getattr(param, "is_embedding_or_output_parameter", False)
    if not (is_table and self.config.gradient_accumulation_fusion):
        return hook
    setattr(param, _ROWS_ADDED, False)

    def after_rows(*args: Any) -> Any:
        rows_added = getattr(param, _ROWS_ADDED)
        setattr(param, _ROWS_ADDED, False)
        if param.grad is not None or not rows_added:
            return hook(*args)
        param.grad = param.new_empty(()).expand_as(param)
        try:
            with swapped(param, grad_added_to_main_grad=True, zero_out_wgrad=False):
                return hook(*args)
        finally:
            param.grad = None

    return after_rows
