"""Weight gradients that go straight into ``main_grad``: of dense linears, and of experts."""

from __future__ import annotations

import sys
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from npu_adapter.ops.derivatives import first_order_only
from npu_adapter.ops.grad_accumulation import accumulate
from npu_adapter.patching.in_call import Original, swapped


def with_the_extension(original: Original, *args: Any, **kwargs: Any) -> Any:
    """For where Megatron imports the extension inside a function."""
    from megatron.core.tensor_parallel.layers import fused_weight_gradient_mlp_cuda

    # Outside this call nobody is to find one.
    with swapped(sys.modules, fused_weight_gradient_mlp_cuda=fused_weight_gradient_mlp_cuda):
        return original(*args, **kwargs)


def experts_accumulate(config: Any, weights: Sequence[Tensor]) -> bool:
    """Whether these weights get their gradients in ``main_grad``, and not from autograd."""
    asked = config.gradient_accumulation_fusion or getattr(
        config, "gemm_gradient_accumulation_fusion", False
    )
    for weight in weights if asked else ():
        if not (
            weight.requires_grad
            and getattr(weight, "main_grad", None) is not None
            and hasattr(weight, "grad_added_to_main_grad")
            # Megatron-FSDP makes its buffers during backward, and fills them from ``grad``.
            and not hasattr(weight, "__fsdp_param__")
        ):
            return False
    return asked


def with_main_grad(
    y: Tensor, x: Tensor, weights: Sequence[Tensor], add: Callable[[Tensor, Tensor], None]
) -> Tensor:
    """Return `y`, a new product of `x` and the detached `weights`.

    Backward calls ``add(x, gradient of y)``, which is to add the weights' gradients to their
    ``main_grad``, and then lets Megatron's hooks know of it.
    """
    return _IntoMainGrad.apply(y, x, add, *weights) if torch.is_grad_enabled() else y


class _IntoMainGrad(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, y: Tensor, x: Tensor, add: Any, *weights: Tensor) -> Tensor:
        ctx.add, ctx.weights = add, weights
        ctx.save_for_backward(x)
        ctx.mark_dirty(y)  # Or the result would be a view that nobody may change.
        return y

    @staticmethod
    @first_order_only("Gradient accumulation fusion")
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        gradient = gradient.contiguous()
        (x,) = ctx.saved_tensors
        ctx.add(x if x.dtype == gradient.dtype else x.to(gradient.dtype), gradient)
        return gradient, None, None, *placeholders(ctx.weights)


def placeholder(weight: Any) -> Tensor:
    """Megatron's hook wants a gradient, to start the reduction. It adds only those of zeros."""
    weight.grad_added_to_main_grad = True
    is_added = getattr(weight, "zero_out_wgrad", False)
    return torch.zeros_like(weight) if is_added else torch.empty_like(weight)


def placeholders(weights: Sequence[Any]) -> Sequence[Tensor]:
    """For experts' weights, of one shape. Nobody reads them, so they share their memory."""
    for weight in weights:
        if getattr(weight, "zero_out_wgrad", False):
            return [placeholder(each) for each in weights]
        weight.grad_added_to_main_grad = True
    return torch.empty_like(weights[0]).expand(len(weights), *weights[0].shape).unbind()


def weight_gradient(weight: Any, is_fused: bool, x: Tensor, grad_output: Tensor) -> Tensor | None:
    """Return what autograd is to get. With `is_fused`, the gradient goes into ``main_grad``."""
    # Megatron-FSDP makes its buffers during backward, and fills them from ``grad``.
    has_buffer = getattr(weight, "main_grad", None) is not None
    if not is_fused or not has_buffer or hasattr(weight, "__fsdp_param__"):
        return rows(grad_output).t() @ rows(x)
    accumulate(x, grad_output, weight.main_grad)
    return placeholder(weight) if hasattr(weight, "grad_added_to_main_grad") else None


def rows(x: Tensor) -> Tensor:
    return x.flatten(0, -2)
