"""The local spec's grouped experts."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from contextvars import ContextVar
from typing import Any

from torch import Tensor

from npu_adapter.mcore.layers import late_wgrad
from npu_adapter.mcore.main_grad import experts_accumulate, with_main_grad
from npu_adapter.ops.grad_accumulation import accumulate_grouped
from npu_adapter.ops.grouped_matmul import grouped_matmul, weight_gradients
from npu_adapter.patching.in_call import Original, holding
from npu_adapter.torch_compat import view_base

# The parameters of the running ``GroupedMLP`` that accumulate. It hands `gmm` only views of them.
_accumulating: ContextVar[tuple[Any, ...]] = ContextVar("accumulating", default=())


def legacy_forward(original: Original, self: Any, *args: Any, **kwargs: Any) -> Any:
    """Megatron's own fusion leaves these weights to autograd, where hooks see their gradients."""
    weights = self.weight1, self.weight2
    is_asked = getattr(self.config, "gemm_gradient_accumulation_fusion", False)
    accumulates = is_asked and experts_accumulate(self.config, weights)
    with holding(_accumulating, weights if accumulates else ()):
        return original(self, *args, **kwargs)


def gmm(x: Tensor, weights: Tensor, batch_sizes: Tensor, trans_b: bool = False) -> Tensor:
    """The one function of NVIDIA's grouped_gemm package that Megatron calls."""
    counts = batch_sizes.tolist()
    owner: Any = next((p for p in _accumulating.get() if p.data_ptr() == weights.data_ptr()), None)
    whole: Any = view_base(weights)
    late = late_wgrad.planned.get((id(whole),))
    if trans_b or (owner is None and late is None):
        return grouped_matmul(x, weights.mT if trans_b else weights, counts)

    # These weights are [inputs, outputs], so the operands change places.
    def add(counts: Sequence[int], x: Tensor, grad_output: Tensor) -> None:
        accumulate_grouped(grad_output, x, owner.main_grad.view(weights.shape).unbind(), counts)

    def multiply(counts: tuple[int, ...], x: Tensor, grad_output: Tensor) -> list[Tensor]:
        return [weight_gradients(x, grad_output, counts).view(whole.shape)]

    y = grouped_matmul(x, weights.detach(), counts)
    if late:
        adds = owner is not None
        return late.attach(y, x, tuple(counts), add if adds else multiply, adds)
    return with_main_grad(y, x, [owner], functools.partial(add, counts))


def grouped_mlp_modules(original: Original, self: Any, moe_use_grouped_gemm: bool) -> Any:
    if not moe_use_grouped_gemm:
        return original(self, moe_use_grouped_gemm)
    from megatron.core.transformer.moe.experts import GroupedMLPSubmodules, TEGroupedMLP

    from npu_adapter.mcore.te.experts import (
        TEColumnParallelGroupedLinear,
        TERowParallelGroupedLinear,
    )

    linears = GroupedMLPSubmodules(TEColumnParallelGroupedLinear, TERowParallelGroupedLinear)
    return functools.partial(TEGroupedMLP, submodules=linears)
