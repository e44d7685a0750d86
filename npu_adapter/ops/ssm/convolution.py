"""The short causal convolution before a recurrence, with one filter for each channel.

Half precision runs on the NPU's convolution. That computes float32 in reduced precision, so float32
is a sum of shifted copies. Tokens are [batch, tokens, channels] and a filter is [channels, width].
A state holds the latest inputs, [sequences, channels, columns].
"""

from __future__ import annotations

import functools
import itertools
from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn import functional

from npu_adapter.ops.fallback import falls_back
from npu_adapter.ops.memo import derived
from npu_adapter.ops.ssm import chunks, fla_kernels
from npu_adapter.ops.ssm.chunks import joined, recomputed, widened
from npu_adapter.ops.ssm.fla_kernels import Bounds
from npu_adapter.ops.ssm.packed import read_bounds, sequence_numbers, with_zero_row
from npu_adapter.ops.ssm.slots import read_slots, without_padding, write_slots, write_steps

# The limits of aclnnConvolution and its backward.
_LONGEST, _WIDEST = 1_000_000, 255


def convolve(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    activation: str | None,
    seq_idx: Tensor | None = None,
) -> Tensor:
    if activation not in (None, "silu", "swish"):
        raise ValueError(f"The convolution's activation is 'silu' or None, not {activation!r}.")
    if seq_idx is not None and seq_idx.shape != x.shape[:2]:
        raise ValueError(
            f"seq_idx has the shape {tuple(seq_idx.shape)}, but [batch, tokens] is "
            f"{tuple(x.shape[:2])}."
        )
    gaps = None
    if seq_idx is not None and x.itemsize == 2 and x.numel():
        gaps = _with_gaps(seq_idx, weight.shape[1] - 1)
    length = x.shape[1] if gaps is None else len(gaps[0])
    if not x.numel() or falls_back("conv1d", _why_not_conv1d(x, weight, bias, length)):
        return _shifted(x, weight, bias, activation, seq_idx)
    return recomputed(functools.partial(_depthwise, activation, gaps), x, weight, bias)


def _why_not_conv1d(x: Tensor, weight: Tensor, bias: Tensor | None, length: int) -> str | None:
    if x.itemsize != 2 or weight.dtype != x.dtype or (bias is not None and bias.dtype != x.dtype):
        return "it is exact only where the input, the filter and the bias are in half precision"
    if length + weight.shape[1] > _LONGEST or weight.shape[1] > _WIDEST:
        return f"it takes at most {_LONGEST} tokens and a filter of {_WIDEST}"
    return None


def _with_gaps(seq_idx: Tensor, reach: int) -> tuple[Tensor, Tensor]:
    """Lay all sequences in one row, with `reach` zeros before each.

    Returns the token at each place, where the one past the last stands for a zero, and each
    token's place.
    """

    def compute() -> tuple[Tensor, Tensor]:
        numbers = seq_idx.cpu()
        starts = functional.pad(numbers[:, 1:] != numbers[:, :-1], (1, 0), value=True).flatten()
        tokens = torch.arange(len(starts), device="cpu")
        places = tokens + reach * starts.cumsum(0)
        sources = tokens.new_full((len(tokens) + reach * int(starts.sum()),), len(tokens))
        sources[places] = tokens
        return sources.to(seq_idx.device), places.to(seq_idx.device)

    return derived(seq_idx, ("gaps between sequences", reach), compute)


def _depthwise(
    activation: str | None,
    gaps: tuple[Tensor, Tensor] | None,
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
) -> Tensor:
    rows = x if gaps is None else with_zero_row(x.flatten(0, 1)).index_select(0, gaps[0])[None]
    channels, width = weight.shape
    y = functional.conv1d(
        rows.mT.contiguous(), weight.unsqueeze(1), bias, padding=width - 1, groups=channels
    )
    y = y[..., : rows.shape[1]].mT.contiguous()
    if gaps is not None:
        y = y.squeeze(0).index_select(0, gaps[1]).view(x.shape)
    return functional.silu(y) if activation else y


def _shifted(
    x: Tensor, weight: Tensor, bias: Tensor | None, activation: str | None, seq_idx: Tensor | None
) -> Tensor:
    # Here, so that the spans' gradients are added before they are rounded.
    weight, bias = widened(weight), None if bias is None else widened(bias)
    reach = weight.shape[1] - 1

    def compute(
        x: Tensor, before: Tensor, weight: Tensor, bias: Tensor | None, numbers: Tensor | None
    ) -> Tensor:
        tokens, stream = x.shape[1], widened(torch.cat([before, x], 1))
        *earlier, latest = weight.to(stream.dtype).t().contiguous()
        total = stream[:, reach:] * latest
        for start, tap in enumerate(earlier):
            shifted = stream[:, start : start + tokens]
            if numbers is not None:
                is_foreign = numbers[:, start : start + tokens] != numbers[:, reach:]
                shifted = shifted.masked_fill(is_foreign.unsqueeze(-1), 0)
            total = torch.addcmul(total, shifted, tap)
        if bias is not None:
            total = total + bias.to(total.dtype)
        return (functional.silu(total) if activation else total).to(x.dtype)

    numbers = None if seq_idx is None else functional.pad(seq_idx.int(), (reach, 0))
    before, outputs = x.new_zeros(len(x), reach, x.shape[2]), []
    for index, span in enumerate(x.split(chunks.SPAN, 1)):
        start = index * chunks.SPAN
        own = None if numbers is None else numbers[:, start : start + reach + span.shape[1]]
        outputs.append(recomputed(compute, span, before, weight, bias, own))
        before = span[:, chunks.SPAN - reach :]
    return joined(outputs, 1)


def continue_rows(
    x: Tensor, weight: Tensor, bias: Tensor | None, activation: str | None, states: Tensor
) -> tuple[Tensor, Tensor]:
    """Each row goes on from its state. Returns the outputs, and state and inputs in one row."""
    stream = torch.cat([states.to(x.dtype).transpose(1, 2), x], 1)
    return convolve(stream, weight, bias, activation)[:, states.shape[2] :], stream


class Continued:
    """Packed sequences [tokens, channels] in one row, each behind the inputs of its state."""

    def __init__(self, x: Tensor, cu_seqlens: Tensor | Sequence[int], states: Tensor) -> None:
        bounds = read_bounds(cu_seqlens, 1, len(x))
        count, _, columns = states.shape
        if count != len(bounds) - 1:
            raise ValueError(f"There are {len(bounds) - 1} sequences, but {count} states.")
        earlier = len(x) + torch.arange(count * columns).view(count, columns)
        own = itertools.starmap(torch.arange, itertools.pairwise(bounds))
        self._order = torch.cat([part for pair in zip(earlier, own, strict=True) for part in pair])
        self._ends = torch.tensor(bounds[1:]) + columns * torch.arange(1, count + 1)
        self._tokens, self._columns = len(x), columns
        table = torch.cat([x, states.to(x.dtype).transpose(1, 2).flatten(0, 1)])
        self._stream = table.index_select(0, self._order.to(x.device))

    def output(self, weight: Tensor, bias: Tensor | None, activation: str | None) -> Tensor:
        output = with_zero_row(convolve(self._stream[None], weight, bias, activation)[0])
        places = (self._order < self._tokens).nonzero().flatten()
        places = functional.pad(places, (0, self._tokens - len(places)), value=len(self._order))
        return output.index_select(0, places.to(output.device))

    def states(self) -> Tensor:
        places = self._ends[:, None] + torch.arange(-self._columns, 0)
        latest = self._stream.index_select(0, places.flatten().to(self._stream.device))
        return latest.unflatten(0, places.shape).transpose(1, 2).contiguous()


# As in flash-linear-attention.


def causal_conv1d(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    *,
    initial_state: Tensor | None = None,
    output_final_state: bool = False,
    activation: str | None = None,
    cu_seqlens: Tensor | Sequence[int] | None = None,
) -> tuple[Tensor, Tensor | None]:
    batch, tokens, _ = x.shape
    bounds = None if cu_seqlens is None else read_bounds(cu_seqlens, batch, tokens)
    if initial_state is None and not output_final_state:
        route = _fla_convolution if fla_kernels.takes("fla_convolution", x) else _convolution
        return route(bounds, x, weight, bias, activation), None
    if initial_state is None:
        initial_state = x.new_zeros(batch if bounds is None else len(bounds) - 1, *weight.shape)
    if bounds is None:
        output, stream = continue_rows(x, weight, bias, activation, initial_state)
        final = stream[:, tokens:].transpose(1, 2).contiguous()
    else:
        continued = Continued(x[0], bounds, initial_state)
        output, final = continued.output(weight, bias, activation)[None], continued.states()
    return output, final if output_final_state else None


def _convolution(
    bounds: Bounds, x: Tensor, weight: Tensor, bias: Tensor | None, activation: str | None
) -> Tensor:
    seq_idx = None if bounds is None else sequence_numbers(bounds, x.shape[1], x.device)
    return convolve(x, weight, bias, activation, seq_idx)


def _convolution_of_fla(
    bounds: Bounds, x: Tensor, weight: Tensor, bias: Tensor | None, activation: str | None
) -> Tensor:
    options = {"activation": activation, "cu_seqlens": fla_kernels.cu_seqlens(bounds, x)}
    return fla_kernels.function_of("fla_convolution")(x, weight=weight, bias=bias, **options)[0]


_fla_convolution = fla_kernels.guarded(
    "fla_convolution", _convolution_of_fla, _convolution, ["x", "the weight", "the bias"]
)


def update_cache(
    x: Tensor, cache: Tensor, *, weight: Tensor, bias: Tensor | None, activation: str | None
) -> tuple[Tensor, Tensor]:
    """Its ``causal_conv1d_update``."""
    return causal_conv1d_update(x, cache, weight, bias, activation), cache


# As in the causal-conv1d package, and in Megatron's kernels for generation.


def causal_conv1d_fn(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    seq_idx: Tensor | None = None,
    initial_states: Tensor | None = None,
    *,
    activation: str | None = None,
) -> Tensor:
    """Here `x` and the result are [batch, channels, tokens]."""
    x = x.transpose(1, 2)
    if initial_states is None and seq_idx is None:
        return causal_conv1d(x, weight, bias, activation=activation)[0].transpose(1, 2)
    if initial_states is None:
        return convolve(x, weight, bias, activation, seq_idx).transpose(1, 2)
    if seq_idx is not None:
        raise ValueError("Give the convolution seq_idx or initial_states, not both.")
    return continue_rows(x, weight, bias, activation, initial_states)[0].transpose(1, 2)


def causal_conv1d_update(
    x: Tensor,
    conv_state: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    activation: str | None = None,
    conv_state_indices: Tensor | None = None,
    intermediate_conv_states: Tensor | None = None,
) -> Tensor:
    """A decode step on [requests, channels] or [requests, tokens, channels], in place."""
    slots, columns = conv_state_indices, conv_state.shape[2]
    rows = x.unsqueeze(1) if x.dim() == 2 else x
    output, stream = continue_rows(rows, weight, bias, activation, read_slots(conv_state, slots))
    if intermediate_conv_states is not None:
        tokens = rows.shape[1]
        windows = torch.stack([stream[:, n + 1 : n + 1 + columns] for n in range(tokens)], 1)
        write_steps(intermediate_conv_states, slots, windows.transpose(2, 3))
    write_slots(conv_state, slots, stream[:, -columns:].transpose(1, 2))
    return without_padding(output, slots).reshape(x.shape)


def causal_conv1d_varlen_fn(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    cu_seqlens: Tensor,
    initial_states: Tensor | None = None,
    activation: str = "silu",
    precomputed_seq_idx: Tensor | None = None,
    precomputed_seq_start: Tensor | None = None,
) -> Tensor:
    """The precomputed arguments repeat what `cu_seqlens` says."""
    if initial_states is None:
        initial_states = x.new_zeros(len(cu_seqlens) - 1, *weight.shape)
    return Continued(x, cu_seqlens, initial_states).output(weight, bias, activation)


def causal_conv1d_varlen_states(x: Tensor, cu_seqlens: Tensor, state_len: int) -> Tensor:
    empty = x.new_zeros(len(cu_seqlens) - 1, x.shape[1], state_len)
    return Continued(x, cu_seqlens, empty).states()


def causal_conv1d_varlen_carry_states(
    x: Tensor, cu_seqlens: Tensor, previous_states: Tensor
) -> Tensor:
    return Continued(x.to(previous_states.dtype), cu_seqlens, previous_states).states()
