"""The launches of ``npu_fusion_attention`` and its backward, and the layout of their statistics."""

from __future__ import annotations

import operator
from collections.abc import Hashable
from dataclasses import replace
from typing import Any, NamedTuple

import torch
import torch_npu
from torch import Tensor

from npu_adapter.ops import guard
from npu_adapter.ops.attention import plain
from npu_adapter.ops.attention.options import Options
from npu_adapter.ops.derivatives import first_order_only
from npu_adapter.ops.device_cache import device_cache
from npu_adapter.ops.guard import attention as checks

# Values of sparse_mode.
MASK_WITH_HINT, MASK, CAUSAL, BAND = 0, 1, 3, 4
_STATISTIC_COPIES = 8
_TENSORS = ("atten_mask", "pse", "sink")

Segments = list[tuple[int, int]]


class Call(NamedTuple):
    """All of a launch but its operands, which are dense and have one dtype.

    Attributes:
        arguments: The kernel's keywords. The mask, bias and sink are these, not those of `options`.
        replay: The forward's dropout: keywords for the kernel, or plain torch's list of masks.
        is_block: The output and the statistics are those of more keys than this call's.
    """

    options: Options
    segments: Segments
    arguments: dict[str, Any]
    replay: Any = None
    is_block: bool = False

    @property
    def mask(self) -> Tensor | None:
        is_full = self.arguments.get("sparse_mode") in (MASK_WITH_HINT, MASK)
        return self.arguments["atten_mask"] if is_full else None

    def plain_options(self) -> Options:
        pse = self.arguments.get("pse")
        bias = None if pse is None else pse.float() * self.options.scale
        return replace(self.options, mask=self.mask, bias=bias, sink=self.arguments.get("sink"))

    def by_query(self, statistic: Tensor, query: Tensor) -> Tensor:
        """From the kernel's order to that of ``query[..., 0]``."""
        if not self.options.packing:
            return statistic.permute(2, 0, 1)
        return statistic.flatten().index_select(0, self._order(query)[0]).view(query.shape[:-1])

    def statistics(self, lse: Tensor) -> tuple[Tensor, Tensor]:
        """The kernel rebuilds probabilities as exp(score - max) / sum, so any such pair will do."""
        if self.options.packing:
            lse = lse.flatten().index_select(0, self._order(lse)[1]).view(lse.shape)
        else:
            lse = lse.permute(1, 2, 0)
        highest = lse.unsqueeze(-1).expand(*lse.shape, _STATISTIC_COPIES).contiguous()
        return highest, torch.ones_like(highest)

    def lse(self, highest: Tensor, total: Tensor, query: Tensor) -> Tensor:
        return self.by_query(highest[..., 0] + total[..., 0].log(), query)

    def _order(self, like: Tensor) -> Tensor:
        return _statistic_order(tuple(q for q, _ in self.segments), like.shape[1], like.device)


#: The kernel's layouts are TND and SBH, which has the heads folded into one dimension.
fold = operator.methodcaller("flatten", 2)


def _forward(query: Tensor, key: Tensor, value: Tensor, call: Call) -> tuple[Any, ...]:
    output, highest, total, _, seed, offset, numels = torch_npu.npu_fusion_attention(
        fold(query), fold(key), fold(value), scale=call.options.scale, **call.arguments
    )
    return output, highest, total, {"seed": seed, "offset": offset, "numels": numels}


def _plain_forward(query: Tensor, key: Tensor, value: Tensor, call: Call) -> tuple[Any, ...]:
    output, lse, kept = plain.forward(query, key, value, call.plain_options())
    return fold(output).clone(), *call.statistics(lse), kept


def _backward(*args: Any) -> tuple[Tensor, ...]:
    *operands, grad, output, highest, total, call = args
    grads = torch_npu.npu_fusion_attention_grad(
        *map(fold, operands),
        grad,
        softmax_max=highest,
        softmax_sum=total,
        attention_in=output,
        scale_value=call.options.scale,
        **call.arguments,
        **call.replay,
    )
    return *map(Tensor.view_as, grads, operands), grads[4]


def _plain_backward(*args: Any) -> tuple[Tensor | None, ...]:
    *operands, grad, output, highest, total, call = args
    query, options = operands[0], call.plain_options()
    grad, output = (tensor.reshape(*query.shape[:-1], -1) for tensor in (grad, output))
    lse = call.lse(highest, total, query)
    kept = [None] * len(call.segments) if isinstance(call.replay, dict) else call.replay
    for_sink = None
    if options.sink is not None:
        terms = (options.sink - lse).exp() * (grad.float() * output).sum(-1)
        for_sink = -terms.flatten(0, -2).sum(0)
    return *plain.backward(grad, operands, output, lse, options, kept), for_sink


def _kind(query: Tensor, key: Tensor, value: Tensor, *others: Any) -> Hashable:
    call = others[-1]
    options, mask, bias = call.options, call.mask, call.arguments.get("pse")
    before, after = options.band
    return (
        (query.dtype, query.shape[-2:], value.shape[-2:], query.dim(), len(call.segments) > 1),
        (guard.rounded(len(query)), guard.rounded(len(key)), guard.rounded(query.shape[1])),
        (before and guard.rounded(before), after and guard.rounded(after)),
        None if mask is None else tuple(n > 1 for n in mask.shape[:-2]),
        None if bias is None else tuple(n > 1 for n in bias.shape[:-2]),
        (options.dropout > 0, "sink" in call.arguments, options.largest_logits is not None),
    )


def _before_forward(query: Tensor, key: Tensor, value: Tensor, call: Call) -> guard.Before:
    """Plain torch must draw from where the kernel began, as it will when it is recomputed."""
    state = torch_npu.npu.get_rng_state(query.device) if call.options.dropout else None

    def undo() -> bool:
        if state is not None:
            torch_npu.npu.set_rng_state(state, query.device)
        return True

    return guard.Before(None, undo)


forward = guard.Guarded(
    "npu_fusion_attention",
    "attention",
    _forward,
    _plain_forward,
    _kind,
    checks.forward,
    before=_before_forward,
)
backward = guard.Guarded(
    "npu_fusion_attention_grad",
    "attention",
    _backward,
    _plain_backward,
    _kind,
    checks.backward,
    # Plain torch cannot draw the kernel's dropout mask again.
    before=lambda *args: guard.Before(None, lambda: not args[-1].options.dropout),
)


class Attention(torch.autograd.Function):
    """As torch_npu's own formula, whose launch of the backward kernel could not be checked.

    The second result holds each row's largest logit, unless plain torch ran and has recorded it.
    """

    @staticmethod
    def forward(
        ctx: Any, query: Tensor, key: Tensor, value: Tensor, sink: Tensor | None, call: Call
    ) -> tuple[Tensor, Tensor | None]:
        output, highest, total, replay = forward(query, key, value, call)
        # Tensors are kept only as saved ones, which recomputation and offloading can free.
        options, arguments = call.options, dict(call.arguments)
        extras = {name: arguments.pop(name) for name in _TENSORS if name in arguments}
        ctx.save_for_backward(query, key, value, output, highest, total, *extras.values())
        if options.mask is not None or options.bias is not None:
            options = replace(options, mask=None, bias=None)
        ctx.call, ctx.extras = Call(options, call.segments, arguments, replay), list(extras)
        ctx.mark_non_differentiable(highest)
        ctx.set_materialize_grads(False)
        return output, highest if isinstance(replay, dict) else None

    @staticmethod
    @first_order_only("Fused attention", "pass --attention-backend unfused")
    def backward(ctx: Any, grad: Tensor | None, _: None) -> tuple[Tensor | None, ...]:
        query, key, value, output, highest, total, *extras = ctx.saved_tensors
        arguments = ctx.call.arguments | dict(zip(ctx.extras, extras, strict=True))
        call = ctx.call._replace(arguments=arguments)
        grad = torch.zeros_like(output) if grad is None else grad
        route = backward if isinstance(call.replay, dict) else _plain_backward
        *grads, for_sink = route(query, key, value, grad, output, highest, total, call)
        return *grads, for_sink if "sink" in arguments else None, None


@device_cache(maxsize=16)
def _statistic_order(lengths: tuple[int, ...], heads: int, device: torch.device) -> Tensor:
    """Indices from the kernel's order of packed statistics to ``[t, n]``, and back again.

    The kernel writes one ``[n, s]`` block for each sequence; asking for another order needs a
    recent CANN.
    """
    blocks = torch.arange(sum(lengths) * heads, device="cpu").split([s * heads for s in lengths])
    order = torch.cat([block.view(heads, -1).t().flatten() for block in blocks])
    return torch.stack([order, order.argsort()]).to(device)
