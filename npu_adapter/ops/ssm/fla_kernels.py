"""flash-linear-attention's Triton kernels for Ascend, for a user who has turned them on.

They get training calls in half precision. Generation stays on ours, which keeps its states.
"""

from __future__ import annotations

import functools
import importlib
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.autograd.graph import saved_tensors_hooks

from npu_adapter.errors import UnsupportedError
from npu_adapter.ops.derivatives import first_order_only
from npu_adapter.ops.guard import Guarded, rounded, samples, tensors_in
from npu_adapter.ops.guard.limits import Comparison, tolerance
from npu_adapter.ops.ssm import switches
from npu_adapter.settings import ENABLE

#: By patch: the function, and the modules that have held it.
_PLACES = {
    "fla_convolution": ("causal_conv1d", "fla.modules.causal_conv1d", "fla.modules.convolution"),
    "fla_delta_rule": ("chunk_gated_delta_rule", "fla.ops.gated_delta_rule"),
    "fla_l2norm": ("l2norm", "fla.modules.norm.l2norm", "fla.modules.l2norm"),
}
DTYPES = torch.bfloat16, torch.float16
#: The guard compares runs of tokens, each as long as one of its chunks.
_RUN = 64

Bounds = list[int] | None


def takes(patch: str, x: Tensor) -> bool:
    """Its backward adds in any order, so deterministic mode keeps ours."""
    return (
        getattr(switches, patch)
        and x.device.type == "npu"
        and x.dtype in DTYPES
        and x.numel() > 0
        and not torch.are_deterministic_algorithms_enabled()
    )


@functools.cache
def function_of(patch: str) -> Callable[..., Any]:
    name, *modules = _PLACES[patch]
    fix = f"Install fla-core[npu], or take {patch} out of {ENABLE}."
    try:
        is_for_ascend = getattr(importlib.import_module("fla.utils"), "IS_NPU", False)
    except Exception as error:
        raise UnsupportedError(f"flash-linear-attention does not load: {error!r}. {fix}") from error
    if not is_for_ascend:
        raise UnsupportedError(
            "flash-linear-attention has no kernels for this device: it is too old, its Triton is "
            f"not Triton-Ascend, or the NPU is emulated. {fix}"
        )
    for module in modules:
        try:
            if callable(function := getattr(importlib.import_module(module), name, None)):
                return function
        except ModuleNotFoundError as error:
            if not f"{module}.".startswith(f"{error.name}."):
                raise
    raise UnsupportedError(f"flash-linear-attention has no {name} in {' or '.join(modules)}. {fix}")


def cu_seqlens(bounds: Bounds, x: Tensor) -> Tensor | None:
    """It would leave the padding unwritten, so that is one more sequence. None is empty."""
    if bounds is None:
        return None
    return torch.tensor(sorted({*bounds, x.shape[1]}), device=x.device)


def guarded(
    patch: str, launch: Callable[..., Tensor], ours: Callable[..., Tensor], names: Sequence[str]
) -> Guarded:
    """Both take the bounds of packed sequences, the tensors of these `names`, then options."""
    operator = f"fla's {_PLACES[patch][0]}"
    refuse = first_order_only(operator, f"take {patch} out of {ENABLE}")(lambda grad: None)

    def once_differentiable(*args: Any) -> Tensor:
        result = launch(*args)
        if result.requires_grad:
            result.register_hook(refuse)
        return result

    def kind(bounds: Bounds, x: Tensor, *others: Any) -> Hashable:
        tensors = list(tensors_in((x, *others)))
        is_trained = torch.is_grad_enabled() and any(t.requires_grad for t in tensors)
        sizes = [t.shape[2:] for t in tensors]
        return bounds is None, is_trained, x.dtype, rounded(x.numel()), *sizes

    def compare(result: Tensor, *args: Any) -> Iterator[Comparison]:
        tol = tolerance(result.dtype)
        # It rounds its intermediate results, so an error follows the size of a whole column.
        wanted = _sampled(ours(*args))
        largest = wanted.abs().amax((1, -1) if wanted.dim() > 3 else -2, keepdim=True)
        yield Comparison("the result", _sampled(result), wanted, largest * tol)
        if not result.requires_grad:
            return
        grad = _noise_like(result)
        found, exact = (_gradients(route, args, names, grad) for route in (launch, ours))
        for name, wanted in exact.items():
            size = wanted.abs().amax()
            if name == "g":  # Steep decays leave only the rounding of terms as large as beta's.
                size = size + exact["beta"].abs().amax()
            what = f"the gradient of {name}"
            yield Comparison(what, found[name], wanted, size * tol, result.dtype, name == "g")

    return Guarded(operator, patch, once_differentiable, ours, kind, compare)


def _sampled(tensor: Tensor) -> Tensor:
    """Some runs of tokens, or a whole filter."""
    if tensor.dim() <= 2:
        return tensor.float()
    return samples.take(tensor, 1, samples.runs(tensor.shape[1], _RUN)).float()


def _noise_like(result: Tensor) -> Tensor:
    """From a generator of its own, and with few numbers to upload."""
    generator = torch.Generator("cpu").manual_seed(0)
    by_token, by_channel = (
        torch.randn(shape, generator=generator, device="cpu").to(result)
        for shape in ((*result.shape[:-1], 1), result.shape[2:])
    )
    return by_token * by_channel


def _gradients(
    route: Callable[..., Tensor], args: Sequence[Any], names: Sequence[str], grad: Tensor
) -> dict[str, Tensor]:
    """Of a pass of its own. Recomputation and offloading must not see what that saves."""
    bounds, *others = args
    pairs = zip(names, others, strict=False)
    leaves = {name: t.detach().requires_grad_() for name, t in pairs if t is not None}
    with torch.enable_grad(), saved_tensors_hooks(Tensor.detach, lambda tensor: tensor):
        result = route(bounds, *map(leaves.get, names), *others[len(names) :])
    grads = torch.autograd.grad(result, list(leaves.values()), grad)
    return dict(zip(leaves, map(_sampled, grads), strict=True))
