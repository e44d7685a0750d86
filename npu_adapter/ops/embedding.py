"""An embedding whose backward adds the tokens' rows to a buffer, and builds no table."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from npu_adapter.ops.derivatives import first_order_only


def embedding(tokens: Tensor, weight: Tensor, total_of: Callable[[Tensor], Tensor]) -> Tensor:
    """Backward adds into ``total_of(weight)``, and gives autograd no gradient for `weight`."""
    return _Embedding.apply(tokens, weight, total_of)


class _Embedding(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, tokens: Tensor, weight: Tensor, total_of: Callable[[Tensor], Tensor]
    ) -> Tensor:
        ctx.save_for_backward(tokens)
        ctx.weight, ctx.total_of = weight, total_of
        return torch.nn.functional.embedding(tokens, weight)

    @staticmethod
    @first_order_only("gradient_accumulation_fusion")
    def backward(ctx: Any, grad_output: Tensor) -> tuple[None, None, None]:
        (tokens,) = ctx.saved_tensors
        total = ctx.total_of(ctx.weight)
        rows = grad_output.to(total.dtype, memory_format=torch.contiguous_format)
        total.index_add_(0, tokens.reshape(-1), rows.reshape(-1, total.shape[1]))
        return None, None, None
