"""flash-linear-attention's Triton kernels for Ascend, for a user who has turned them on.

They get training calls in half precision. Generation stays on ours, which keeps its states.
"""

from __future__ import annotations

import functools
import importlib
from collections.abc import Callable, Hashable, Iterator
from typing import Any

import torch
from torch import Tensor

from npu_adapter.errors import UnsupportedError
from npu_adapter.ops.guard import Guarded, rounded
from npu_adapter.ops.guard.limits import Comparison, tolerance
from npu_adapter.ops.ssm import switches
from npu_adapter.settings import ENABLE

#: By patch: the function, and the modules that have held it.
_PLACES = {
    "fla_convolution": ("causal_conv1d", "fla.modules.causal_conv1d", "fla.modules.convolution"),
    "fla_delta_rule": ("chunk_gated_delta_rule", "fla.ops.gated_delta_rule"),
    "fla_l2norm": ("l2norm", "fla.modules.norm.l2norm", "fla.modules.l2norm"),
}
#: The guard compares a row's first tokens, which depend on no others. These are several chunks.
_COMPARED = 256

Bounds = list[int] | None


def takes(patch: str, x: Tensor) -> bool:
    """Its backward adds in any order, so deterministic mode keeps ours."""
    return (
        getattr(switches, patch)
        and x.device.type == "npu"
        and x.dtype in (torch.bfloat16, torch.float16)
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


def guarded(patch: str, launch: Callable[..., Tensor], ours: Callable[..., Tensor]) -> Guarded:
    """Both take the bounds of packed sequences, then tensors and options, and have autograd."""

    def kind(bounds: Bounds, x: Tensor, *others: Any) -> Hashable:
        sizes = [t.shape[2:] for t in (x, *others) if isinstance(t, Tensor)]
        return bounds is None, x.dtype, rounded(x.numel()), *sizes

    def start(value: Any) -> Any:
        return value[:, :_COMPARED] if isinstance(value, Tensor) and value.dim() > 2 else value

    def compare(result: Tensor, bounds: Bounds, *others: Any) -> Iterator[Comparison]:
        wanted = ours(bounds and [min(end, _COMPARED) for end in bounds], *map(start, others))
        # It rounds its intermediate results, so an error follows the size of a whole column.
        largest = wanted.abs().amax((1, -1) if wanted.dim() > 3 else -2, keepdim=True)
        yield Comparison("the result", start(result), wanted, largest * tolerance(result.dtype))

    return Guarded(f"fla's {_PLACES[patch][0]}", patch, launch, ours, kind, compare)
