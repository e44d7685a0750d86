"""Compares what the device computes with plain torch in float64 on the host."""

from __future__ import annotations

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from npu_adapter.acceptance.definition import expect
from npu_adapter.ops.fallback import KERNEL_DTYPES

#: The norm of the error over the norm of the reference: a few roundings in half precision.
TOLERANCE = {torch.bfloat16: 1.6e-2, torch.float16: 2e-3, torch.float32: 1e-4}
# One wrong element would drown in that norm, so each is also held against the largest value.
_SINGLE_ELEMENT = 2

Function = Callable[..., Tensor]


def noise(*shape: int) -> Tensor:
    """Drawn on the host, so that a fault in the device's generator cannot hide another."""
    return torch.randn(shape)


def bf16_noise(*shape: int) -> tuple[Tensor, Tensor]:
    """The same bf16 numbers on the device, and in float64 on the host."""
    x = noise(*shape).bfloat16()
    return x.to("npu"), x.double()


def close(what: str, got: Tensor | None, wanted: Tensor, dtype: torch.dtype) -> float:
    """Return the error as a share of what is allowed for `dtype`."""
    expect(got is not None, f"{what} is missing")
    assert got is not None
    expect(got.shape == wanted.shape, f"{what} is {list(got.shape)}, not {list(wanted.shape)}")
    wanted = wanted.detach().cpu().double()
    difference = got.detach().cpu().double() - wanted
    overall = difference.norm() / wanted.norm().clamp_min(1e-30)
    single = difference.abs().max() / wanted.abs().max().clamp_min(1e-30)
    error, limit = float(torch.maximum(overall, single / _SINGLE_ELEMENT)), TOLERANCE[dtype]
    expect(error <= limit, f"{what} in {dtype} has a relative error of {error:.2g}, over {limit}")
    return error / limit


def same(what: str, got: Tensor, wanted: Tensor) -> None:
    got, wanted = got.cpu(), wanted.cpu()
    expect(
        got.dtype == wanted.dtype and torch.equal(got, wanted),
        f"{what} in {wanted.dtype} begins {got.flatten()[:4].tolist()} and differs from what is "
        f"expected, which begins {wanted.flatten()[:4].tolist()}",
    )


def compare(
    fused: Function,
    plain: Function,
    inputs: dict[str, Tensor],
    dtypes: Sequence[torch.dtype] = KERNEL_DTYPES,
) -> float:
    """Compare the result and each input's gradient. Return the worst share of the tolerance."""
    errors = []
    for dtype in dtypes:
        on_device = [x.to(dtype).to("npu").requires_grad_() for x in inputs.values()]
        on_host = [x.to(dtype).double().requires_grad_() for x in inputs.values()]
        got, wanted = fused(*on_device), plain(*on_host)
        expect(got.dtype == dtype, f"the result for {dtype} is {got.dtype}")
        errors.append(close("the result", got, wanted, dtype))
        upstream = noise(*wanted.shape).to(dtype)
        got.backward(upstream.to("npu"))
        wanted.backward(upstream.double())
        for name, ours, theirs in zip(inputs, on_device, on_host, strict=True):
            assert theirs.grad is not None
            errors.append(close(f"the gradient of {name}", ours.grad, theirs.grad, dtype))
    return max(errors)


def margin(*errors: float) -> str:
    return f"worst error {max(errors):.0%} of the tolerance"
