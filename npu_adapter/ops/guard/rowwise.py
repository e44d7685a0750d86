"""References for the kernels that treat each row by itself.

A formula takes the tolerance of the format and the call's arguments in fp32. It returns the result,
and the error that its terms allow where they can cancel.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Hashable, Iterator
from typing import Any

import torch
from torch import Tensor

from npu_adapter.ops.guard import Guarded, rounded, samples
from npu_adapter.ops.guard.limits import ACCUMULATION, Comparison, Sum, tolerance

Formula = Callable[..., tuple[Tensor, "Tensor | None"]]

MASKED_SCORE = -10000.0  # The softmax kernel's, and Megatron's.
_CUBIC, _SLOPE = 0.044715, math.sqrt(2 / math.pi)


def by_rows(
    operator: str,
    patch: str,
    launch: Callable[..., Tensor],
    formula: Formula,
    kind: Callable[..., Hashable],
    sample: Callable[[Tensor], Tensor] = samples.rows,
) -> Guarded:
    """For one result in the first argument's dtype. The other tensors broadcast over its rows."""

    def plain(*args: Any) -> Tensor:
        return formula(0.0, *map(_wide, args))[0].to(args[0].dtype)

    def compare(result: Tensor, *args: Any) -> Iterator[Comparison]:
        def sampled(x: Tensor) -> Tensor:
            return sample(x.expand(*result.shape[:-1], *x.shape[-1:]))

        chosen = (_wide(sampled(x)) if isinstance(x, Tensor) else x for x in args)
        yield Comparison("the result", sample(result), *formula(tolerance(result.dtype), *chosen))

    return Guarded(operator, patch, launch, plain, kind, compare)


def _wide(x: Any) -> Any:
    return x.float() if isinstance(x, Tensor) and x.is_floating_point() else x


def kind_of_rows(x: Tensor) -> Hashable:
    return x.dtype, x.shape[-1], rounded(x.shape[:-1].numel()), x.is_contiguous()


def _normal_share(x: Tensor, approximate: str) -> tuple[Tensor, Tensor]:
    """What GELU multiplies `x` by, and the derivative of that."""
    if approximate == "tanh":
        tanh = (_SLOPE * x * (1 + _CUBIC * x * x)).tanh()
        return (1 + tanh) / 2, (1 - tanh * tanh) * (_SLOPE / 2) * (1 + 3 * _CUBIC * x * x)
    return (1 + (x / math.sqrt(2)).erf()) / 2, (x * x / -2).exp() * (_SLOPE / 2)


def gelu(_: float, x: Tensor, approximate: str) -> tuple[Tensor, Tensor]:
    return x * _normal_share(x, approximate)[0], x.abs() * ACCUMULATION


def gelu_backward(_: float, grad: Tensor, x: Tensor, approximate: str) -> tuple[Tensor, Tensor]:
    share, slope = _normal_share(x, approximate)
    return grad * (share + x * slope), grad.abs() * (1 + x.abs()) * ACCUMULATION


def swiglu(_: float, x: Tensor) -> tuple[Tensor, Tensor]:
    gate, linear = x.tensor_split(2, -1)
    product = gate * linear
    return product * gate.sigmoid(), product.abs() * torch.finfo(torch.float32).eps


def swiglu_backward(_: float, grad: Tensor, x: Tensor) -> tuple[Tensor, Tensor]:
    gate, linear = x.tensor_split(2, -1)
    sigmoid, factors = gate.sigmoid(), torch.cat([grad * linear, grad * gate], -1)
    slopes = torch.cat([sigmoid * (1 + gate * (1 - sigmoid)), sigmoid], -1)
    return factors * slopes, factors.abs() * (1 + gate.abs().tile(2)) * ACCUMULATION


def quarter_turn(x: Tensor, interleaved: bool) -> Tensor:
    pair_dim, pair_shape = (-1, (-1, 2)) if interleaved else (-2, (2, -1))
    first, second = x.unflatten(-1, pair_shape).unbind(pair_dim)
    return torch.stack([-second, first], pair_dim).flatten(-2)


def rotate(share: float, x: Tensor, cos: Tensor, sin: Tensor, mode: str) -> tuple[Tensor, Tensor]:
    return _added(share, x * cos, quarter_turn(x, mode == "interleave") * sin)


def rotate_backward(
    share: float, grad: Tensor, cos: Tensor, sin: Tensor, mode: str
) -> tuple[Tensor, Tensor]:
    return _added(share, grad * cos, -quarter_turn(grad * sin, mode == "interleave"))


def _added(share: float, first: Tensor, second: Tensor) -> tuple[Tensor, Tensor]:
    return first + second, (first.abs() + second.abs()) * (share / 2)


def softmax(_: float, scores: Tensor, mask: Tensor, scale: float) -> tuple[Tensor, Tensor]:
    logits = (scores * scale).masked_fill(mask, MASKED_SCORE)
    highest = logits.amax(-1, keepdim=True)
    powers = (logits - highest).exp()
    result = powers / powers.sum(-1, keepdim=True)
    return result, result * highest.abs() * ACCUMULATION


def softmax_backward(
    share: float, grad: Tensor, result: Tensor, mask: Tensor, scale: float
) -> tuple[Tensor, Tensor]:
    terms = grad * result * scale
    size = terms.abs() + result * terms.abs().sum(-1, keepdim=True)
    return (terms - result * terms.sum(-1, keepdim=True)).masked_fill(mask, 0), size * (share / 2)


def rms_norm(x: Tensor, gamma: Tensor, eps: float) -> tuple[Tensor, Tensor]:
    """The result in fp32, and the reciprocal of each row's root mean square."""
    x = x.float()
    rstd = (x.square().mean(-1, keepdim=True) + eps).rsqrt()
    return x * rstd * gamma.float(), rstd


def compare_rms_norm(results: Any, x: Tensor, gamma: Tensor, eps: float) -> Iterator[Comparison]:
    y, rstd = rms_norm(samples.rows(x), gamma, eps)
    # A kernel may round the normalised row, also to a subnormal, before it applies gamma.
    lost = gamma.float().abs() * (torch.finfo(x.dtype).tiny * torch.finfo(x.dtype).eps)
    yield Comparison("the result", samples.rows(results[0]), y, lost)
    yield Comparison("rstd", samples.rows(results[1]), rstd)


def rms_norm_input_grad(
    grad: Tensor, x: Tensor, gamma: Tensor, rstd: Tensor
) -> tuple[Tensor, Tensor]:
    """In fp32, and the size of its terms."""
    normalised, scaled = x.float() * rstd, grad.float() * gamma.float()
    terms = scaled * normalised
    size = scaled.abs() + normalised.abs() * terms.abs().mean(-1, keepdim=True)
    return (scaled - normalised * terms.mean(-1, keepdim=True)) * rstd, size * rstd


def compare_rms_norm_backward(
    results: Any, grad: Tensor, x: Tensor, gamma: Tensor, rstd: Tensor
) -> Iterator[Comparison]:
    rows = samples.rows
    wanted, size = rms_norm_input_grad(rows(grad), rows(x), gamma, rows(rstd))
    yield Comparison(
        "the input's gradient", rows(results[0]), wanted, size * tolerance(x.dtype) / 2
    )
    found, total = samples.take(results[1], 0), Sum(x.dtype)
    dim = max(range(x.dim() - 1), key=x.size)
    for part in samples.parts(x.shape[dim], rstd.numel() // x.shape[dim] * len(found)):
        dy, own, scale = (samples.take(t, dim, [part]) for t in (grad, x, rstd))
        total.add_terms(samples.take(own, -1) * scale * samples.take(dy, -1))
    yield Comparison("gamma's gradient", found, total.value, total.slack(repeats=True))
