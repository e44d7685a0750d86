"""Adds a linear's weight gradient straight into the buffer that is reduced."""

from __future__ import annotations

from torch import Tensor


def accumulate(inputs: Tensor, grad_output: Tensor, main_grad: Tensor) -> None:
    """``main_grad += grad_output.T @ inputs``, over all leading dimensions."""
    if not inputs.numel():
        return  # An expert that got no token.
    inputs = inputs.reshape(-1, inputs.shape[-1])
    grad_output = grad_output.reshape(-1, grad_output.shape[-1]).t()
    if inputs.dtype == grad_output.dtype == main_grad.dtype:
        main_grad.addmm_(grad_output, inputs)
    else:
        # Half-precision operands with an fp32 result are not verified for the NPU's matmul.
        main_grad.add_(grad_output @ inputs)
