"""GELU in the form that the call asks for, as the kernels of torch's own operators."""

from __future__ import annotations

import contextlib
import warnings
from collections.abc import Callable, Hashable, Iterator
from typing import Any

import torch
import torch_npu
from torch import Tensor

from npu_adapter.ops.guard import rounded, rowwise, samples

_MOST_DIMENSIONS = 8


def _kind(x: Tensor, *others: Any) -> Hashable:
    """Any caller's tensors come here, so the width is rounded too."""
    width = rounded(x.shape[-1]) if x.dim() else 0
    return x.dtype, width, rounded(x.numel()), x.is_contiguous(), others[-1]


_forward = rowwise.by_rows(
    "npu_gelu",
    "gelu",
    lambda x, form: torch_npu.npu_gelu(x, approximate=form),
    rowwise.gelu,
    _kind,
    samples.elements,
)
_backward = rowwise.by_rows(
    "npu_gelu_backward",
    "gelu",
    lambda gradient, x, form: torch_npu.npu_gelu_backward(gradient, x, approximate=form),
    rowwise.gelu_backward,
    _kind,
    samples.elements,
)


def gelu(x: Tensor, *, approximate: str = "none") -> Tensor:
    if x.dim() > _MOST_DIMENSIONS:
        return gelu(x.flatten(), approximate=approximate).view(x.shape)
    return _forward(x, approximate)


def _gelu_out(x: Tensor, *, approximate: str = "none", out: Tensor) -> Tensor:
    result = gelu(x, approximate=approximate)
    return out.resize_(x.shape).copy_(result)


def _gelu_in_place(x: Tensor, *, approximate: str = "none") -> Tensor:
    return x.copy_(gelu(x, approximate=approximate))


def _gelu_backward(gradient: Tensor, x: Tensor, *, approximate: str = "none") -> Tensor:
    if x.dim() > _MOST_DIMENSIONS:
        return _gelu_backward(gradient.flatten(), x.flatten(), approximate=approximate).view(
            x.shape
        )
    return _backward(gradient, x, approximate)


@contextlib.contextmanager
def as_torchs_kernels() -> Iterator[None]:
    """Below autograd, so ``F.gelu`` stays the object that configs hold, compare and save."""
    kernels: dict[str, Callable[..., Any]] = {
        "gelu": gelu,
        "gelu.out": _gelu_out,
        "gelu_": _gelu_in_place,
        "gelu_backward": _gelu_backward,
    }
    library = torch.library.Library("aten", "IMPL")
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "(?s).*Overriding a previously registered kernel")
        for name, kernel in kernels.items():
            library.impl(name, kernel, "PrivateUse1")
    yield
    del library  # This puts torch_npu's kernels back.
