"""Megatron's linears under sequence parallelism, with their collectives under their matmuls."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from npu_adapter.errors import UnsupportedError
from npu_adapter.mcore.layers import delayed_wgrad
from npu_adapter.mcore.main_grad import rows, weight_gradient
from npu_adapter.ops.derivatives import first_order_only
from npu_adapter.ops.tp_overlap import gather_matmul, matmul_scatter
from npu_adapter.parallel.collectives import start_gather, start_reduce_scatter
from npu_adapter.patching import Original

_NAME = "--tp-comm-overlap"


def check_config(config: Any) -> None:
    pieces = _pieces(config)
    if pieces is not None and (not isinstance(pieces, int) or pieces < 1):
        raise UnsupportedError(f"--tp-comm-overlap-pieces must be 1 or more, not {pieces!r}.")


def column(
    original: Original, self: Any, input: Tensor, weight: Tensor, *args: Any, **how: Any
) -> Any:
    """In place of ``_forward_impl``, which gathers and multiplies."""
    config = self.config
    if not (
        config.tp_comm_overlap
        and config.tp_comm_overlap_ag
        and how.get("sequence_parallel")
        and _fits(self, input, weight)
        and not getattr(config, f"tp_comm_overlap_disable_{getattr(self, 'ub_name', '')}", False)
        # The output layer may put its weight gradient off, or ask for a wider result.
        and how.get("grad_output_buffer") is None
        and how.get("output_dtype") in (None, input.dtype)
    ):
        return original(self, input, weight, *args, **how)
    shape = len(input) * self.tp_group.size(), *input.shape[1:-1], len(weight)
    output = _GatherLinear.apply(input, weight, self).view(shape)
    return output if how["bias"] is None else output + how["bias"]


def row(original: Original, self: Any, input_: Tensor) -> Any:
    """In place of ``forward``, which multiplies, reduce-scatters and adds the bias."""
    if not (
        self.config.tp_comm_overlap
        and self.config.tp_comm_overlap_rs
        and self.sequence_parallel
        and self.input_is_parallel
        and not self.explicit_expert_comm
        and _fits(self, input_, self.weight)
        and len(input_) % self.tp_group.size() == 0
    ):
        return original(self, input_)
    is_delayed = delayed_wgrad.is_delayed(self, input_, [self.weight])
    weight = self.weight.detach() if is_delayed else self.weight
    output = _ScatterLinear.apply(input_, weight, self, is_delayed)
    output = output.view(-1, *input_.shape[1:-1], len(weight))
    if self.skip_bias_add:
        return output, self.bias
    return output if self.bias is None else output + self.bias, None


def _fits(layer: Any, x: Tensor, weight: Tensor) -> bool:
    return (
        layer.tp_group is not None
        and layer.tp_group.size() > 1
        and x.device.type == "npu"
        and x.dim() > 1
        and x.numel() > 0
        and x.dtype == weight.dtype
        and not torch.is_autocast_enabled("npu")
    )


def _pieces(config: Any) -> int | None:
    return getattr(config, "tp_comm_overlap_pieces", None)


class _GatherLinear(torch.autograd.Function):
    """As in Megatron, only this rank's rows are kept, and backward gathers them again."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, layer: Any) -> Tensor:
        # Hooks on saved tensors give back another object, which has no main_grad.
        ctx.layer, ctx.weight, ctx.shape = layer, weight, x.shape
        ctx.save_for_backward(x if ctx.needs_input_grad[1] else None, weight)
        return gather_matmul(rows(x), weight.t(), layer.tp_group, _pieces(layer.config))[0]

    @staticmethod
    @first_order_only(_NAME)
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        (x, weight), layer = ctx.saved_tensors, ctx.layer
        gradient, group = rows(gradient).contiguous(), layer.tp_group
        if x is None:
            for_x = matmul_scatter(gradient, weight, group, _pieces(layer.config))
            return for_x.view(ctx.shape), None, None
        # Two matmuls hide the two collectives whole.
        gathered = start_gather(rows(x), group, 0)
        partial = gradient @ weight
        scattered = start_reduce_scatter(partial, group, 0)
        is_fused = layer.gradient_accumulation_fusion
        for_weight = weight_gradient(ctx.weight, is_fused, gathered(), gradient)
        return scattered().view(ctx.shape), for_weight, None


class _ScatterLinear(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, layer: Any, is_delayed: bool) -> Tensor:
        ctx.layer, ctx.weight, ctx.shape, ctx.is_delayed = layer, layer.weight, x.shape, is_delayed
        ctx.save_for_backward(x if ctx.needs_input_grad[1] or is_delayed else None, weight)
        return matmul_scatter(rows(x), weight.t(), layer.tp_group, _pieces(layer.config))

    @staticmethod
    @first_order_only(_NAME)
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        (x, weight), layer = ctx.saved_tensors, ctx.layer
        for_x, whole = gather_matmul(
            gradient, weight, layer.tp_group, _pieces(layer.config), keep=x is not None
        )
        if whole is None:
            return for_x.view(ctx.shape), None, None, None

        def compute() -> list[Tensor | None]:
            return [weight_gradient(ctx.weight, layer.gradient_accumulation_fusion, x, whole)]

        if ctx.is_delayed:
            delayed_wgrad.put_off(layer, [ctx.weight], compute)
        return for_x.view(ctx.shape), None if ctx.is_delayed else compute()[0], None, None
