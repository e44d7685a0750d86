"""Weight gradients that wait for ``backward_dw``, which Megatron calls while tokens travel.

Such a linear multiplies by a detached weight. Its gradient reaches the real one later, in a
backward pass of its own, so that the hooks which start the reduction run only then. A gradient is
put off only inside a schedule that is sure to ask for it.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor

from npu_adapter.errors import UnsupportedError
from npu_adapter.mcore.main_grad import weight_gradient
from npu_adapter.ops.derivatives import first_order_only
from npu_adapter.parallel.collectives import start_gather
from npu_adapter.patching.in_call import Original, swapped

Gradients = Sequence[Tensor | None]

# Not per thread: recomputation runs in autograd's.
_now = SimpleNamespace(in_chunk=False, in_layer=False, experts=())
_waiting: dict[Any, list[tuple[Sequence[Tensor], Callable[[], Gradients]]]] = {}


def run_chunk(original: Original, *args: Any, **kwargs: Any) -> Any:
    try:
        with swapped(_now, in_chunk=True):
            result = original(*args, **kwargs)
        # Those that Megatron does not ask, such as a LoRA adapter's.
        for layer in list(_waiting):
            backward_dw(layer)
    finally:
        _waiting.clear()
    return result


def run_layer(original: Original, *args: Any, **kwargs: Any) -> Any:
    with swapped(_now, in_layer=_now.in_chunk):
        return original(*args, **kwargs)


def run_experts(
    original: Original, self: Any, hidden_states: Tensor, *args: Any, **kwargs: Any
) -> Any:
    """The dispatch's backward asks grouped experts, if their tokens have a gradient."""
    from megatron.core.transformer.moe.experts import TEGroupedMLP

    if not (
        self.config.overlap_dispatch_backward_with_experts_wgrad
        and hidden_states.requires_grad
        and isinstance(self.experts, TEGroupedMLP)
    ):
        return original(self, hidden_states, *args, **kwargs)
    with swapped(_now, experts=(self.experts.linear_fc1, self.experts.linear_fc2)):
        return original(self, hidden_states, *args, **kwargs)


def check_config(config: Any) -> None:
    """In place of Megatron's check, which also asks for TransformerEngine's version."""
    if getattr(config, "overlap_dispatch_backward_with_experts_wgrad", False) and (
        config.overlap_moe_expert_parallel_comm
    ):
        raise UnsupportedError(
            "--overlap-dispatch-backward-with-experts-wgrad does not work with "
            "--overlap-moe-expert-parallel-comm. Use --delay-wgrad-compute with that."
        )


def is_delayed(layer: Any, x: Tensor, weights: Sequence[Tensor]) -> bool:
    return (
        (layer in _now.experts or (_now.in_layer and layer.config.delay_wgrad_compute))
        and torch.is_grad_enabled()
        and not torch.is_autocast_enabled(x.device.type)
        and x.requires_grad
        and all(weight.requires_grad and weight.is_leaf for weight in weights)
    )


def delaying(original: Original) -> Original:
    """In place of ``_forward_impl`` of Megatron's two linears."""

    @functools.wraps(original)
    def forward(*args: Any, **how: Any) -> Any:
        return _linear(original, *args, **how) if _now.in_layer else original(*args, **how)

    return forward


def _linear(
    original: Original, self: Any, input: Tensor, weight: Tensor, *args: Any, **how: Any
) -> Any:
    if not is_delayed(self, input, [weight]) or how.get("grad_output_buffer") is not None:
        return original(self, input, weight, *args, **how)

    def gradients(x: Tensor, grad_output: Tensor) -> Gradients:
        if how["sequence_parallel"]:
            x = start_gather(x, self.tp_group, 0)()
        return [weight_gradient(weight, how["gradient_accumulation_fusion"], x, grad_output)]

    # Megatron's linear for frozen weights gives a bias no gradient.
    frozen = {**how, "bias": None, "wgrad_deferral_limit": None}
    output = original(self, input, weight.detach(), *args, **frozen)
    output = with_delayed(output, input, self, [weight], gradients)
    return output if how["bias"] is None else output + how["bias"]


def with_delayed(
    y: Tensor,
    x: Tensor,
    layer: Any,
    weights: Sequence[Tensor],
    gradients: Callable[[Tensor, Tensor], Gradients],
) -> Tensor:
    """Return `y`, a product of `x` and the detached `weights`.

    Their gradients are ``gradients(x, gradient of y)``, which the layer's ``backward_dw`` calls.
    """
    return _Note.apply(y, x, layer, weights, gradients)


def put_off(layer: Any, weights: Sequence[Tensor], compute: Callable[[], Gradients]) -> None:
    _waiting.setdefault(layer, []).append((weights, compute))


def backward_dw(layer: Any) -> None:
    """Compute what this layer has put off. Each weight's hooks run once."""
    with torch.enable_grad():
        ends = [_Deliver.apply(compute, *weights) for weights, compute in _waiting.pop(layer, ())]
    if ends:
        torch.autograd.backward(ends, [torch.empty_like(end) for end in ends])


class _Note(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, y: Tensor, x: Tensor, layer: Any, weights: Any, gradients: Any) -> Tensor:
        ctx.layer, ctx.weights, ctx.gradients = layer, weights, gradients
        ctx.save_for_backward(x)
        return y.detach()  # Or the result would be a view that nobody may change.

    @staticmethod
    @first_order_only("--delay-wgrad-compute")
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        gradient = gradient.contiguous()
        compute = functools.partial(ctx.gradients, ctx.saved_tensors[0].detach(), gradient)
        put_off(ctx.layer, ctx.weights, compute)
        return gradient, None, None, None, None


class _Deliver(torch.autograd.Function):
    """Autograd takes over a gradient that a node returns, but copies one that it is handed."""

    @staticmethod
    def forward(ctx: Any, compute: Callable[[], Gradients], *weights: Tensor) -> Tensor:
        ctx.compute = compute
        return weights[0].new_empty(0)

    @staticmethod
    def backward(ctx: Any, _: Tensor) -> tuple[Tensor | None, ...]:
        return None, *ctx.compute()
