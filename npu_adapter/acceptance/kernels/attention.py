"""``npu_fusion_attention``, in each way that the adapter calls it."""

from __future__ import annotations

from dataclasses import replace
from functools import partial
from typing import Any

import torch
import torch_npu
from torch import Tensor

from npu_adapter.acceptance import plain
from npu_adapter.acceptance.comparison import bf16_noise, close, compare, margin, noise, same
from npu_adapter.acceptance.definition import check, expect, probe
from npu_adapter.forwarding import rng
from npu_adapter.ops.attention import (
    Options,
    Packing,
    attention,
    block_backward,
    block_forward,
    partial_forward,
)
from npu_adapter.ops.attention.merge import merge

_check = partial(check, group="attention")
_WIDTH = 64
_OPTIONS = Options(scale=_WIDTH**-0.5)
_HALF = (torch.bfloat16, torch.float16)
_ENDS = (17, 64, 96)
_DOCUMENT = torch.bucketize(torch.arange(96), torch.tensor(_ENDS), right=True)
_OTHER_DOCUMENT = _DOCUMENT[:, None] != _DOCUMENT
_NO_RING = "Or keep it on and pass --cp-comm-type a2a, which does not depend on this."


def _inputs(queries: int = 96, keys: int = 96, batch: int = 2, value: int = _WIDTH) -> Any:
    return {
        "the query": noise(queries, batch, 4, _WIDTH),
        "the key": noise(keys, batch, 2, _WIDTH),
        "the value": noise(keys, batch, 2, value),
    }


def _fused(**options: Any) -> Any:
    return partial(attention, options=replace(_OPTIONS, **options))


def _plain(hidden: Tensor | None) -> Any:
    return partial(plain.attention, hidden=hidden)


@_check("full and causal attention with grouped queries", "attention")
def causal() -> str:
    return margin(
        compare(_fused(), _plain(None), _inputs(40)),
        compare(_fused(causal=True), _plain(plain.band(96, 96)), _inputs()),
        compare(_fused(causal=True), _plain(plain.band(40, 96)), _inputs(40), _HALF),
    )


@_check("the 2048 x 2048 mask covers a longer sequence", "attention")
def long_sequence() -> str:
    inputs = _inputs(64, 2100, batch=1)
    return margin(compare(_fused(causal=True), _plain(plain.band(64, 2100)), inputs, _HALF))


@_check("a sliding window includes both of its ends", "attention")
def window() -> str:
    fused = _fused(causal=True, window=(7, 0))
    return margin(compare(fused, _plain(plain.band(96, 96, 7)), _inputs(), _HALF))


@_check("True hides a key, alone and with causality", "attention")
def mask() -> str:
    hidden = (noise(2, 1, 96, 96) > 0) & ~torch.eye(96, dtype=torch.bool)
    on_device, both = hidden.to("npu"), hidden | plain.band(96, 96)
    return margin(
        compare(_fused(mask=on_device), _plain(hidden), _inputs(), _HALF),
        compare(_fused(mask=on_device, causal=True), _plain(both), _inputs(), _HALF),
    )


@_check("a query that sees no key spoils no other, nor any gradient", "attention")
def left_padding() -> str:
    padding = (torch.arange(96) < 9).expand(2, 1, 1, 96)
    fused = _fused(mask=padding.to("npu"), causal=True)
    reference = _plain(padding | plain.band(96, 96))

    def real_tokens(*operands: Tensor) -> Tensor:
        output = fused(*operands)
        expect(output.isfinite().all(), "the output of a padding token is not finite")
        return output[9:]

    return margin(compare(real_tokens, lambda *x: reference(*x)[9:], _inputs(), _HALF))


@_check("packed sequences stay apart", "attention")
def packed() -> str:
    fused = _fused(causal=True, packing=Packing(_ENDS, _ENDS))
    reference = _plain(_OTHER_DOCUMENT | plain.band(96, 96))
    return margin(
        compare(lambda *xs: fused(*(x[:, 0] for x in xs))[:, None], reference, _inputs(batch=1))
    )


@_check("values may be narrower than keys, as in MLA", "attention")
def narrow_values() -> str:
    return margin(
        compare(_fused(causal=True), _plain(plain.band(96, 96)), _inputs(value=32), _HALF)
    )


@_check("the kernel adds its bias before it scales", "attention")
def bias() -> str:
    added = noise(1, 4, 96, 96)
    reference = partial(plain.attention, bias=added)
    return margin(compare(_fused(bias=added.to("npu")), reference, _inputs(), _HALF))


@_check(
    "attention sinks",
    "attention",
    fix="Or keep it on: only --softmax-type other than vanilla uses sinks, which need CANN 8.5.",
)
def sink() -> str:
    return margin(
        compare(
            lambda q, k, v, sink: _fused(sink=sink)(q, k, v),
            lambda q, k, v, sink: plain.attention(q, k, v, sink=sink),
            {**_inputs(), "the sink": noise(4) + 4},
            _HALF,
        )
    )


@_check("dropout has the right rate, follows the generator, and is the same backward", "attention")
def dropout() -> str:
    inputs, state, fused = _inputs(keys=_WIDTH), rng.get_state(), _fused(dropout=0.25)
    # With the identity as values, the output shows which probabilities were kept.
    identity = torch.eye(_WIDTH)[:, None, None].expand(-1, 2, 2, -1)
    showing = [x.bfloat16().to("npu") for x in (inputs["the query"], inputs["the key"], identity)]
    kept, again = (fused(*showing).cpu().permute(1, 2, 0, 3) != 0 for _ in range(2))
    expect(abs(kept.float().mean() - 0.75) < 0.02, f"{kept.float().mean():.2f} is kept, not 0.75")
    expect(not torch.equal(kept, again), "two calls in a row drop the same probabilities")
    rng.set_state(state)

    def reference(query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        return plain.mix(plain.probabilities(query, key) * kept / 0.75, value)

    return margin(compare(fused, reference, inputs, [torch.bfloat16]))


def _in_blocks(inputs: Any, options: Options, hidden: Tensor | None) -> str:
    """Attend to two blocks of keys and merge them, as the ring does."""
    query, key, value = leaves = [x.bfloat16().double().requires_grad_() for x in inputs.values()]
    wanted = plain.attention(query, key, value, hidden)
    upstream = noise(*wanted.shape).bfloat16().double()
    gradients = torch.autograd.grad(wanted, leaves, upstream)

    def laid_out(x: Tensor) -> Tensor:
        return x[:, 0] if options.packing else x

    q, k, v, dy = (laid_out(x.detach()).bfloat16().to("npu") for x in (*leaves, upstream))
    pairs = list(zip(k.chunk(2), v.chunk(2), strict=True))
    blocks = [block_forward(q, *pair, options) for pair in pairs]
    lse = torch.stack([block.lse for block in blocks]).logsumexp(0)
    output = torch.stack([b.output * (b.lse - lse).exp()[..., None] for b in blocks]).sum(0)
    errors = [close("the merged result", output, laid_out(wanted), torch.bfloat16)]
    first, second = (
        block_backward(dy, q, *pair, output, lse, options, block.replay)
        for pair, block in zip(pairs, blocks, strict=True)
    )
    merged = first[0] + second[0], *(torch.cat([first[i], second[i]]) for i in (1, 2))
    for name, got, gradient in zip(inputs, merged, gradients, strict=True):
        errors.append(close(f"the gradient of {name}", got, laid_out(gradient), torch.bfloat16))
    return margin(*errors)


@_check("blocks merge by their statistics, forward and backward", "context_parallel", fix=_NO_RING)
def blocks() -> str:
    return _in_blocks(_inputs(keys=192), _OPTIONS, None)


@_check("packed statistics lie in one block for each sequence", "context_parallel", fix=_NO_RING)
def packed_blocks() -> str:
    options = replace(_OPTIONS, packing=Packing(_ENDS, _ENDS))
    return _in_blocks(_inputs(keys=192, batch=1), options, _OTHER_DOCUMENT.repeat(1, 2))


@_check("npu_ring_attention_update merges two blocks", "attention", fix=_NO_RING)
def merged_blocks() -> str:
    errors, packed = [], replace(_OPTIONS, packing=Packing(_ENDS, _ENDS))
    for options, width in ((_OPTIONS, _WIDTH), (packed, _WIDTH), (packed, 48)):
        inputs = _inputs(keys=192, batch=1 if options.packing else 2, value=width)
        q, k, v = (x.bfloat16().double() for x in inputs.values())
        hidden = _OTHER_DOCUMENT.repeat(1, 2) if options.packing else None
        query, key, value = (x.squeeze(1).to("npu", torch.bfloat16) for x in (q, k, v))
        pairs = zip(key.chunk(2), value.chunk(2), strict=True)
        first, second = (partial_forward(query, *pair, options)[0] for pair in pairs)
        got = merge(first._replace(output=first.output.float()), second)
        wanted = plain.attention(q, k, v, hidden).squeeze(1)
        for output in got.output, merge(first, second).output:
            errors.append(close("the merged result", output, wanted, torch.bfloat16))
        wanted = torch.logaddexp(first.lse().cpu(), second.lse().cpu())
        errors.append(close("the log-sum-exp", got.lse(), wanted, torch.float32))
    return margin(*errors)


@_check("a block's backward rebuilds its dropout mask", "context_parallel", fix=_NO_RING)
def block_dropout() -> str:
    options, state = replace(_OPTIONS, dropout=0.25), rng.get_state()
    query, key, value = leaves = [
        x.bfloat16().to("npu").requires_grad_() for x in _inputs().values()
    ]
    whole = attention(query, key, value, options)
    upstream = noise(*whole.shape).bfloat16().to("npu")
    wanted = torch.autograd.grad(whole, leaves, upstream)
    rng.set_state(state)
    output, lse, replay = block_forward(query, key, value, options)
    close("the block's result", output, whole, torch.bfloat16)
    got = block_backward(upstream, query, key, value, output, lse, options, replay)
    pairs = zip(got, wanted, strict=True)
    return margin(*(close("a gradient", ours, theirs, torch.bfloat16) for ours, theirs in pairs))


@probe("attention gives zeros for a query that sees no key")
def empty_rows() -> None:
    x, _ = bf16_noise(32, 1, 2, 64)
    hidden = (torch.arange(32) < 4)[:, None].repeat(1, 32).to("npu")
    rows = attention(x, x, x, Options(0.125, mask=hidden))[:4]
    same("those rows", rows, torch.zeros_like(rows))


@probe("attention broadcasts a [b, 1, 1, s] mask itself")
def broadcast_mask() -> None:
    x, on_host = bf16_noise(32, 2, 2, 64)
    hidden, folded = (torch.arange(32) > 20).repeat(2, 1, 1, 1), x.flatten(2)
    got = torch_npu.npu_fusion_attention(
        folded, folded, folded, 2, "SBH", atten_mask=hidden.to("npu"), scale=0.125, sparse_mode=1
    )[0]
    close(
        "the result",
        got,
        plain.attention(on_host, on_host, on_host, hidden).flatten(2),
        torch.bfloat16,
    )


def _packed(x: Tensor, ends: list[int], **options: Any) -> Any:
    return torch_npu.npu_fusion_attention(
        x, x, x, 2, "TND", scale=0.125, actual_seq_qlen=ends, actual_seq_kvlen=ends, **options
    )


@probe("packed attention takes an empty sequence")
def empty_sequence() -> None:
    x, _ = bf16_noise(32, 2, 64)
    close("the result", _packed(x, [0, 12, 32])[0], _packed(x, [12, 32])[0], torch.bfloat16)


@probe('softmax_layout="TND" gives packed statistics in token order')
def statistics_by_token() -> None:
    x, on_host = bf16_noise(32, 2, 64)
    _, highest, total, *_ = _packed(x, [32], softmax_layout="TND")
    wanted = (torch.einsum("qnd,knd->qnk", on_host, on_host) * 0.125).logsumexp(-1)
    close("the log-sum-exp", (highest + total.log())[..., 0], wanted, torch.bfloat16)
