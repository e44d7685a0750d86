"""What both recurrences share: cutting tokens into chunks, and the decay between two tokens.

Everything inside a scan is float32, and each result and gradient is rounded once. So a scan is
bound by its memory traffic, and its backward is written by hand to take few passes.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any, Protocol

import torch
from torch import Tensor
from torch.nn import functional
from torch.utils.checkpoint import checkpoint

from npu_adapter.ops.device_cache import device_cache
from npu_adapter.ops.ssm import switches

CHUNK = 128
#: Tokens whose intermediate results are alive at once.
SPAN = 4096
#: A log decay whose exponential is exactly zero. Unlike -inf, it can be multiplied by zero.
FORGET = -1e4


class Span(Protocol):
    """A recurrence over some chunks. Tensors of tokens are [chunks, batch, heads, tokens, ...].

    It is made from a state and its inputs, which are views in their own dtypes. All-zero inputs
    keep the state.
    """

    #: The state with which each chunk begins, and that after the last.
    entering: Tensor
    final: Tensor

    def output(self) -> Tensor: ...

    def gradients(self, for_output: Tensor, for_final: Tensor) -> Sequence[Tensor]:
        """Those of the state and of each input."""


Recurrence = Callable[..., Span]


def widened(tensor: Tensor) -> Tensor:
    return tensor.to(torch.promote_types(tensor.dtype, torch.float32))


def dense(tensor: Tensor, dtype: torch.dtype) -> Tensor:
    return tensor.to(dtype, memory_format=torch.contiguous_format).contiguous()


def joined(pieces: list[Tensor], dim: int) -> Tensor:
    return pieces[0].contiguous() if len(pieces) == 1 else torch.cat(pieces, dim)


def next_power_of_two(number: int) -> int:
    return 1 << max(number - 1, 0).bit_length()


def without_autocast(tensor: Tensor) -> torch.autocast:
    return torch.autocast(tensor.device.type, enabled=False)


def recomputed(function: Callable[..., Any], *tensors: Tensor | None) -> Any:
    """Call `function` without autocast, and keep only its inputs for backward."""

    def run(first: Tensor, *others: Tensor | None) -> Any:
        with without_autocast(first):
            return function(first, *others)

    call: Callable[..., Any] = run
    if torch.is_grad_enabled() and not switches.keep_scans:
        call = functools.partial(checkpoint, run, use_reentrant=False, preserve_rng_state=False)
    return call(*tensors)


def heads_in_group(heads: int, groups: int) -> int:
    if heads % groups:
        raise ValueError(f"{heads} heads cannot be divided among {groups} groups.")
    return heads // groups


def to_heads(tensor: Tensor, heads: int, dim: int = 1) -> Tensor:
    """From groups to heads along `dim`, where neighbouring heads share a group."""
    shape = list(tensor.shape)
    shape.insert(dim + 1, heads_in_group(heads, shape[dim]))
    return tensor.unsqueeze(dim + 1).expand(shape).flatten(dim, dim + 1)


class Decays:
    """From log decays [rows, steps]: `between` [rows, i, j], which is zero for j > i, and
    `from_start` and `to_end` [rows, steps].

    Each exponent is summed from its own terms. A difference of running sums would lose a small
    decay that follows a large one, and would overflow above the diagonal.
    """

    def __init__(self, log_decay: Tensor) -> None:
        steps = log_decay.shape[1]
        self._terms = _terms_of_exponents(steps, log_decay.device, log_decay.dtype)
        is_first, pairs, up_to, after = self._terms
        log_decay = log_decay.clamp(min=FORGET)
        # No pair has the first step's term, so its place serves to mask the upper triangle.
        exponents = log_decay.masked_fill(is_first, FORGET) @ pairs
        self.between = exponents.exp_().view(-1, steps, steps)
        self.from_start, self.to_end = (log_decay @ up_to).exp_(), (log_decay @ after).exp_()

    def gradient(
        self, for_exponents: Tensor, for_from_start: Tensor, for_to_end: Tensor, for_whole: Tensor
    ) -> Tensor:
        """`for_exponents` is `between` times its gradient. `for_whole` is that of a row's decay."""
        _, pairs, up_to, after = self._terms
        total = torch.addmm(
            for_exponents.flatten(1) @ pairs.t(), for_from_start * self.from_start, up_to.t()
        )
        total = torch.addmm(total, for_to_end * self.to_end, after.t())
        return total.addcmul_(for_whole.view(-1, 1), self.from_start[:, -1:])


@device_cache(maxsize=None)
def _terms_of_exponents(steps: int, device: torch.device, dtype: torch.dtype) -> Sequence[Tensor]:
    """Row k of each table marks the exponents that have step k's term."""
    with torch.inference_mode(False):
        step = torch.arange(steps, device="cpu")
        k, i, j = step[:, None, None], step[:, None], step
        pairs = torch.where(k == 0, j > i, (j < k) & (k <= i)).flatten(1)
        return (step == 0).to(device), *(t.to(dtype).to(device) for t in (pairs, i <= j, i > j))


def passed_on(
    step: Callable[..., Tensor], state: Tensor, *operands: Tensor, backwards: bool = False
) -> tuple[Tensor, Tensor]:
    """Take `step` once for each chunk. Returns the state that each chunk was handed, and the last.

    `step` gets the chunk's operands and then the state.
    """
    order = -1 if backwards else 1
    handed = []
    for own in list(zip(*(tensor.unbind() for tensor in operands), strict=True))[::order]:
        handed.append(state)
        state = step(*own, state)
    return torch.stack(handed[::order]), state


def scan(
    recurrence: Recurrence,
    inputs: Sequence[Tensor],
    state: Tensor,
    chunk: int = CHUNK,
    every_chunk: bool = False,
) -> tuple[Tensor, Tensor]:
    """Run over inputs [batch, tokens, heads, ...] from `state`, in the state's precision.

    Returns outputs like the first input, and states [batch, heads, chunks, ...]: after every
    chunk, or after the last alone.
    """
    tokens = inputs[0].shape[1]
    chunk = min(chunk, next_power_of_two(tokens))
    if missing := -tokens % chunk:
        inputs = [functional.pad(t, (0, 0) * (t.dim() - 2) + (0, missing)) for t in inputs]
    if every_chunk:
        after: list[Tensor] = []

        def note(_: Tensor, span: Span) -> None:
            after.extend([span.entering[1:], span.final[None]])

        output, _ = _run(recurrence, chunk, state, inputs, note)
        states = torch.cat(after).movedim(0, 2)
    else:
        keeps = switches.keep_scans and torch.is_grad_enabled()
        output, final = _Scan.apply(recurrence, chunk, keeps, state, *inputs)
        states = final.unsqueeze(2)
    return output[:, :tokens].contiguous() if missing else output, states


def _spans(first: Tensor, chunk: int) -> list[slice]:
    """A larger batch has shorter spans, until the states between them would weigh too much."""
    batch, tokens = first.shape[:2]
    length = max(SPAN // min(max(batch, 1), 4) // chunk, 1) * chunk
    return [slice(start, start + length) for start in range(0, tokens, length)]


def _in_chunks(tensor: Tensor, tokens: slice, chunk: int) -> Tensor:
    piece = tensor[:, tokens]
    return piece.unflatten(1, (piece.shape[1] // chunk, chunk)).movedim((1, 2), (0, 3))


def _run(
    recurrence: Recurrence,
    chunk: int,
    state: Tensor,
    inputs: Sequence[Tensor],
    note: Callable[[Tensor, Span], None] = lambda state, span: None,
) -> tuple[Tensor, Tensor]:
    """Autograd can follow this. `note` gets each span, and the state with which it began."""
    output = inputs[0].new_empty(inputs[0].shape)
    with without_autocast(state):
        for tokens in _spans(output, chunk):
            span = recurrence(state, *(_in_chunks(tensor, tokens, chunk) for tensor in inputs))
            _in_chunks(output, tokens, chunk).copy_(span.output())
            note(state, span)
            state = span.final
            del span
    return output, state


class _Scan(torch.autograd.Function):
    """Keeps the inputs and the state with which each span begins."""

    @staticmethod
    def forward(
        ctx: Any, recurrence: Recurrence, chunk: int, keeps: bool, state: Tensor, *inputs: Tensor
    ) -> tuple[Tensor, Tensor]:
        states: list[Tensor] = []
        ctx.recurrence, ctx.chunk, ctx.count, ctx.kept = recurrence, chunk, len(inputs), []

        def note(state: Tensor, span: Span) -> None:
            states.append(state)
            if keeps:
                _keep(ctx, span)

        output, final = _run(recurrence, chunk, state, inputs, note)
        ctx.save_for_backward(*inputs, *states)
        # A kept span must not hold a result, which holds the span in turn.
        return output, final.clone() if keeps else final

    @staticmethod
    def backward(ctx: Any, for_output: Tensor, for_state: Tensor) -> tuple[Tensor | None, ...]:
        saved, chunk = ctx.saved_tensors, ctx.chunk
        inputs, states = saved[: ctx.count], saved[ctx.count :]
        if torch.is_grad_enabled():  # A second derivative may follow.
            aliases = [tensor.view_as(tensor) for tensor in (states[0], *inputs)]
            results = _run(ctx.recurrence, chunk, aliases[0], aliases[1:])
            upstream = for_output, for_state
            return None, None, None, *_gradients_with_graph(results, upstream, aliases)
        grads = [tensor.new_empty(tensor.shape) for tensor in inputs]
        with without_autocast(for_state):
            for tokens, state in reversed(
                list(zip(_spans(for_output, chunk), states, strict=True))
            ):
                pieces = (_in_chunks(tensor, tokens, chunk) for tensor in inputs)
                span = ctx.kept.pop() if ctx.kept else ctx.recurrence(state, *pieces)
                for_state, *found = span.gradients(_in_chunks(for_output, tokens, chunk), for_state)
                del span
                for grad in grads:
                    _in_chunks(grad, tokens, chunk).copy_(found.pop(0))
        return None, None, None, for_state, *grads


def _keep(ctx: Any, span: Span) -> None:
    """Until the first backward. Another, under ``retain_graph``, recomputes it."""
    ctx.kept.append(span)


def _gradients_with_graph(
    results: Sequence[Tensor], grads: Sequence[Tensor], inputs: Sequence[Tensor]
) -> list[Tensor | None]:
    pairs = [pair for pair in zip(results, grads, strict=True) if pair[0].requires_grad]
    results, grads = zip(*pairs, strict=True)
    wanted = [tensor for tensor in inputs if tensor.requires_grad]
    found = iter(torch.autograd.grad(results, wanted, grads, create_graph=True))
    return [next(found) if tensor.requires_grad else None for tensor in inputs]
