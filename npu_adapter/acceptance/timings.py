"""Times each kernel against the plain torch that it replaces, at the sizes of Qwen3 in bf16.

A module of ``kernels`` may add its own with `timing`, or with `measure` for more than two routes.
"""

from __future__ import annotations

import statistics
import time
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import torch
import torch_npu
from torch import Tensor
from torch.nn import functional

from npu_adapter import emulator
from npu_adapter.acceptance.definition import check
from npu_adapter.acceptance.plain import band
from npu_adapter.ops import grad_accumulation, norm, optimizer_step, rope, token_permute
from npu_adapter.ops.attention import Options, attention
from npu_adapter.ops.cross_entropy import cross_entropy
from npu_adapter.ops.grouped_matmul import grouped_matmul
from npu_adapter.ops.masked_softmax import masked_softmax
from npu_adapter.ops.paged_attention import Requests, paged_attention
from npu_adapter.ops.swiglu import swiglu

Route = Callable[[], object]
#: Builds the inputs, and returns the kernel's route and the one that it replaces.
Pair = Callable[[], tuple[Route, Route]]

_ROUNDS, _CALLS = 5, 5
_EXPERTS, _TOP_K = 16, 8


def timing(what: str, patch: str, **fields: Any) -> Callable[[Pair], Pair]:
    """Add a pair to the group ``timings``. Pass its large sizes through `size`."""

    def add(pair: Pair) -> Pair:
        name = pair.__name__.removesuffix("_")
        add_check = check(what, patch, group="timings", name=name, relied_on=False, **fields)
        add_check(lambda: measure(dict(zip(("kernel_ms", "replaced_ms"), pair(), strict=True))))
        return pair

    return add


def size(real: int) -> int:
    """The emulator only shows that both routes run, so it gets a small size."""
    return max(real // 2048, 1) * 32 if emulator.is_running() else real


def measure(routes: dict[str, Route]) -> str | dict[str, float]:
    """The median time of a call, the host's share included. The routes take turns."""
    for route in routes.values():
        route()  # The first call of a shape loads its kernels.
    if emulator.is_running():
        return "each route ran, and the emulator has no times"
    times: dict[str, list[float]] = {name: [] for name in routes}
    for _ in range(_ROUNDS):
        for name, route in routes.items():
            torch_npu.npu.synchronize()
            began = time.perf_counter()
            for _ in range(_CALLS):
                route()
            torch_npu.npu.synchronize()
            times[name].append((time.perf_counter() - began) * 1000 / _CALLS)
    return {name: round(statistics.median(found), 4) for name, found in times.items()}


def _noise(*shape: int, dtype: torch.dtype = torch.bfloat16) -> Tensor:
    return torch.randn(shape, dtype=dtype, device="npu")


def _trained(kernel: Callable[..., Any], replaced: Callable[..., Any], *inputs: Tensor) -> Any:
    """Both routes, forward and backward."""
    leaves = [tensor.requires_grad_() for tensor in inputs]
    with torch.no_grad():
        upstream = torch.randn_like(kernel(*leaves))

    def run(function: Callable[..., Any]) -> object:
        return torch.autograd.grad(function(*leaves), leaves, upstream, allow_unused=True)

    return partial(run, kernel), partial(run, replaced)


@timing("causal attention", "attention")
def attention_() -> Any:
    length, scale = size(2048), 128**-0.5
    hidden = band(length, length).to("npu")

    def plain(query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        key, value = (x.repeat_interleave(4, 2) for x in (key, value))
        scores = torch.einsum("qbnd,kbnd->bnqk", query, key).float() * scale
        weights = scores.masked_fill(hidden, -10000).softmax(-1).to(value.dtype)
        return torch.einsum("bnqk,kbnd->qbnd", weights, value)

    fused = partial(attention, options=Options(scale, causal=True))
    return _trained(fused, plain, *(_noise(length, 1, heads, 128) for heads in (32, 8, 8)))


@timing("a decoding step, against gathering the keys", "paged_attention")
def paged_attention_() -> Any:
    count, blocks = size(32), size(4096) // 32
    table = torch.randperm(count * blocks).view(count, blocks).int().to("npu")
    requests = Requests([1] * count, [blocks * 32] * count, table, 32)
    keys, values = _noise(2, count * blocks, 32, 2, 128)
    attend = partial(paged_attention, _noise(count, 8, 128), keys, values, requests)
    options = Options(128**-0.5)
    return partial(attend, options), partial(attend, replace(options, fused=False))


@timing("the masked softmax", "masked_softmax")
def masked_softmax_() -> Any:
    hidden = band(size(2048), size(2048)).to("npu")
    return _trained(
        lambda scores: masked_softmax(scores, hidden, 0.5),
        lambda scores: (scores.float() * 0.5).masked_fill(hidden, -10000).softmax(-1).bfloat16(),
        _noise(1, 32, *hidden.shape),
    )


@timing("RMSNorm", "norm")
def rms_norm() -> Any:
    def plain(x: Tensor, weight: Tensor) -> Tensor:
        wide = x.float()
        return (wide * (wide.square().mean(-1, keepdim=True) + 1e-6).rsqrt()).to(x.dtype) * weight

    inputs = _noise(size(4096), size(4096)), _noise(size(4096))
    return _trained(partial(norm.rms_norm, eps=1e-6), plain, *inputs)


@timing("rotary embedding", "rope")
def rotary() -> Any:
    angles = _noise(size(4096), 1, 1, 128)
    cos, sin = angles.cos(), angles.sin()

    def plain(x: Tensor) -> Tensor:
        first, second = x.chunk(2, -1)
        return x * cos + torch.cat([-second, first], -1) * sin

    return _trained(partial(rope.rotate, cos=cos, sin=sin), plain, _noise(len(angles), 1, 32, 128))


@timing("the exact GELU, against its formula", "gelu", fix="GELU then takes the tanh form.")
def gelu() -> Any:
    x = _noise(size(4096), size(16384))
    return _trained(functional.gelu, lambda x: x * 0.5 * (1 + torch.erf(x * 0.5**0.5)), x)


def _plain_swiglu(x: Tensor, weights: Tensor | None = None) -> Tensor:
    gate, linear = x.chunk(2, -1)
    y = functional.silu(gate) * linear
    return y if weights is None else y * weights


@timing("SwiGLU", "swiglu")
def swiglu_() -> Any:
    return _trained(swiglu, _plain_swiglu, _noise(size(4096), size(24576)))


@timing("the experts' SwiGLU, with routing weights", "swiglu")
def weighted_swiglu() -> Any:
    inputs = _noise(size(32768), size(1536)), _noise(size(32768), 1)
    return _trained(lambda x, weights: swiglu(x, None, weights), _plain_swiglu, *inputs)


@timing("the experts' matmuls", "grouped_matmul")
def grouped_matmul_() -> Any:
    counts = [size(2048)] * _EXPERTS

    def plain(x: Tensor, *weights: Tensor) -> Tensor:
        return torch.cat([rows @ w.mT for rows, w in zip(x.split(counts), weights, strict=True)])

    return _trained(
        lambda x, *weights: grouped_matmul(x, [w.mT for w in weights], counts),
        plain,
        _noise(sum(counts), size(2048)),
        *(_noise(size(1536), size(2048)) for _ in counts),
    )


def _accumulation(rows: int, inputs: int, outputs: int) -> Any:
    operands = _noise(rows, inputs), _noise(rows, outputs)
    main_grad = torch.zeros(outputs, inputs, device="npu")
    return (
        partial(grad_accumulation.accumulate, *operands, main_grad),
        partial(grad_accumulation.accumulate_plainly, *operands, main_grad),
    )


@timing("an MLP's weight gradient, added in the matmul", "grad_accumulation")
def dense_accumulation() -> Any:
    return _accumulation(size(4096), size(4096), size(24576))


@timing("the same for the output layer", "grad_accumulation")
def wide_accumulation() -> Any:
    return _accumulation(size(4096), size(2048), size(151936))


@timing("the same for the experts", "grad_accumulation")
def expert_accumulation() -> Any:
    counts = [size(2048)] * _EXPERTS
    x, dy = _noise(sum(counts), size(2048)), _noise(sum(counts), size(1536))
    main_grads = torch.zeros(_EXPERTS, dy.shape[1], x.shape[1], device="npu").unbind()
    weights = _noise(_EXPERTS, x.shape[1], dy.shape[1]).mT.contiguous().requires_grad_()
    y = grouped_matmul(x, weights.mT, counts)

    def replaced() -> None:
        (found,) = torch.autograd.grad(y, weights, dy, retain_graph=True)
        for main_grad, gradient in zip(main_grads, found, strict=True):
            main_grad.add_(gradient)

    return partial(grad_accumulation.accumulate_grouped, x, dy, main_grads, counts), replaced


def _permutation(probs_dtype: torch.dtype) -> Any:
    chosen = torch.rand(size(4096), 128).topk(_TOP_K).indices
    routes = torch.zeros(len(chosen), 128, dtype=torch.bool).scatter(1, chosen, True).to("npu")
    numbers = torch.arange(len(routes), device="npu").expand(128, -1)

    def fused(tokens: Tensor, probs: Tensor) -> Tensor:
        rows, row_probs, index = token_permute.permute(tokens, routes, probs)  # type: ignore[misc]
        return token_permute.unpermute(rows, index) + row_probs.sum()  # type: ignore[union-attr]

    def plain(tokens: Tensor, probs: Tensor) -> Tensor:
        by_expert = routes.t().contiguous()
        index = numbers.masked_select(by_expert)
        sums = torch.zeros_like(tokens).index_add(0, index, tokens.index_select(0, index))
        return sums + probs.t().masked_select(by_expert).sum()

    inputs = _noise(len(routes), size(2048)), _noise(*routes.shape, dtype=probs_dtype)
    return _trained(fused, plain, *inputs)


@timing("sorting tokens by expert and back", "token_permute")
def token_permute_() -> Any:
    return _permutation(torch.bfloat16)


@timing("the same by indices, as under an fp32 router", "token_permute")
def permute_by_index() -> Any:
    return _permutation(torch.float32)


@timing("the loss", "cross_entropy")
def loss() -> Any:
    logits = _noise(size(1024), size(151936))
    target = torch.randint(logits.shape[1], [len(logits)]).to("npu")

    def plain(logits: Tensor) -> Tensor:
        wide = logits.float()
        wide = wide - wide.detach().amax(-1, keepdim=True)
        return wide.exp().sum(-1).log() - wide.gather(1, target[:, None])[:, 0]

    return _trained(partial(cross_entropy, target=target, group=None), plain, logits)


@timing("AdamW, against torch's foreach form", "optimizer_step")
def adamw() -> Any:
    weights = [_noise(size(4096), size(4096), dtype=torch.float32) for _ in range(8)]
    rows = []
    for weight in weights:
        weight.grad = torch.randn_like(weight)
        rows.append((weight, weight.grad, torch.zeros_like(weight), torch.zeros_like(weight)))
    settings = {"lr": 1e-3, "beta1": 0.9, "beta2": 0.999, "weight_decay": 0.01, "eps": 1e-8}
    return (
        partial(optimizer_step.adamw, rows, optimizer_step.step_count(1), **settings),
        torch.optim.AdamW(weights, foreach=True).step,
    )
