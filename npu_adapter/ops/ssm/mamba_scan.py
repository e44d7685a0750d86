"""Mamba-2's scan (arXiv 2405.21060), with the arguments of mamba-ssm and of Megatron's kernels.

For each head, with a state S of [head size, state size]:

    S = exp(dt A) S + dt x B';    y = (S C + D x) silu(z)

x and z are [batch, tokens, heads, size], B and C [batch, tokens, groups, state size], dt
[batch, tokens, heads], and A [heads].
"""

from __future__ import annotations

import bisect
import math

import torch
from torch import Tensor
from torch.nn import functional

from npu_adapter.ops.fallback import falls_back
from npu_adapter.ops.ssm.chunks import CHUNK, scan, to_heads, widened
from npu_adapter.ops.ssm.convolution import convolve
from npu_adapter.ops.ssm.mamba_span import MambaSpan
from npu_adapter.ops.ssm.packed import forget_at_starts, read_bounds, scan_each
from npu_adapter.ops.ssm.slots import read_slots, without_padding, write_slots, write_steps

_NO_LIMIT = (0.0, math.inf)


def mamba_chunk_scan_combined(
    x: Tensor,
    dt: Tensor,
    A: Tensor,
    B: Tensor,
    C: Tensor,
    chunk_size: int,
    D: Tensor | None = None,
    z: Tensor | None = None,
    dt_bias: Tensor | None = None,
    initial_states: Tensor | None = None,
    seq_idx: Tensor | None = None,
    cu_seqlens: Tensor | None = None,
    dt_softplus: bool = False,
    dt_limit: tuple[float, float] = _NO_LIMIT,
    return_final_states: bool = False,
    return_varlen_states: bool = False,
    state_dtype: torch.dtype | None = None,
) -> Tensor | tuple[Tensor, ...]:
    """`chunk_size` and `state_dtype` tune the CUDA kernel. Here the states are always float32."""
    dt = _step_sizes(dt, dt_bias, dt_softplus, dt_limit)
    log_decay = dt * A
    if return_varlen_states:
        if cu_seqlens is None:
            raise ValueError("return_varlen_states needs cu_seqlens.")
        bounds = read_bounds(cu_seqlens, *x.shape[:2])
        state = _first_states(initial_states, len(bounds) - 1, x, B)
        y, each, _ = scan_each(MambaSpan, _inputs(x, dt, log_decay, B, C, D, z), state, bounds)
        return (y, each[-1:], each) if return_final_states else (y, each)
    if seq_idx is not None:
        log_decay = forget_at_starts(log_decay, seq_idx)
    state = _first_states(initial_states, len(x), x, B)
    y, states = scan(MambaSpan, _inputs(x, dt, log_decay, B, C, D, z), state)
    return (y, states[:, :, -1]) if return_final_states else y


def mamba_split_conv1d_scan_combined(
    zxbcdt: Tensor,
    conv1d_weight: Tensor,
    conv1d_bias: Tensor | None,
    dt_bias: Tensor,
    A: Tensor,
    D: Tensor,
    chunk_size: int,
    *,
    seq_idx: Tensor | None = None,
    activation: str = "silu",
    headdim: int | None = None,
    ngroups: int = 1,
    norm_before_gate: bool = True,
    state_dtype: torch.dtype | None = None,
) -> Tensor:
    """All between a mixer's input projection and its norm, so `norm_before_gate` has no part."""
    heads, channels = len(A), len(conv1d_weight)
    inner = heads * (D.shape[1] if headdim is None else headdim)
    z, xbc, dt = zxbcdt.split([inner, channels, heads], -1)
    xbc = convolve(xbc, conv1d_weight, conv1d_bias, activation, seq_idx)
    x, B, C = xbc.split([inner, (channels - inner) // 2, (channels - inner) // 2], -1)
    x, z = (t.unflatten(-1, (heads, -1)) for t in (x, z))
    B, C = (t.unflatten(-1, (ngroups, -1)) for t in (B, C))
    y = mamba_chunk_scan_combined(
        x, dt, A, B, C, chunk_size, D, z, dt_bias, seq_idx=seq_idx, dt_softplus=True
    )
    assert isinstance(y, Tensor)
    return y.flatten(2)


def mamba_chunk_scan_combined_varlen(
    x: Tensor,
    dt: Tensor,
    A: Tensor,
    B: Tensor,
    C: Tensor,
    chunk_size: int,
    cu_chunk_seqlens: Tensor,
    last_chunk_indices: Tensor,
    seq_idx: Tensor | None,
    out: Tensor,
    D: Tensor | None = None,
    z: Tensor | None = None,
    dt_bias: Tensor | None = None,
    initial_states: Tensor | None = None,
    dt_softplus: bool = False,
    dt_limit: tuple[float, float] = _NO_LIMIT,
    *,
    return_intermediate_states: bool = False,
    intermediate_chunk_indices: Tensor | None = None,
    return_raw_states: bool = False,
    state_dtype: torch.dtype | None = None,
) -> Tensor | tuple[Tensor, Tensor]:
    """Megatron's prefill, without a batch dimension. Fills `out`, and returns the final states.

    For prefix caching it also returns the states after some of Megatron's chunks, or after all.
    """
    edges, last = cu_chunk_seqlens.tolist(), last_chunk_indices.tolist()
    bounds = read_bounds([0, *(edges[chunk + 1] for chunk in last)], 1, len(x))
    asked = [] if intermediate_chunk_indices is None else intermediate_chunk_indices.tolist()
    if return_raw_states or return_intermediate_states:
        asked = list(range(len(edges) - 1))
    marks, piece = [], chunk_size if chunk_size <= CHUNK else math.gcd(chunk_size, CHUNK)
    for chunk in asked:
        sequence = min(bisect.bisect_left(last, chunk), len(last) - 1)
        done = edges[chunk + 1] - bounds[sequence]
        if done % chunk_size and edges[chunk + 1] != bounds[sequence + 1]:
            raise ValueError(f"Only a sequence's last chunk may have under {chunk_size} tokens.")
        marks.append((sequence, max(done - 1, 0) // piece))

    dt = _step_sizes(dt, dt_bias, dt_softplus, dt_limit)
    inputs = [tensor.unsqueeze(0) for tensor in _inputs(x, dt, dt * A, B, C, D, z)]
    state = _first_states(initial_states, len(last), x, B)
    y, *states = scan_each(MambaSpan, inputs, state, bounds, piece, marks)
    out.copy_(y[0])
    final, marked = (tensor.to(state_dtype or C.dtype) for tensor in states)
    if return_intermediate_states:
        return marked
    return (final, marked) if return_raw_states or intermediate_chunk_indices is not None else final


def selective_state_update(
    state: Tensor,
    x: Tensor,
    dt: Tensor,
    A: Tensor,
    B: Tensor,
    C: Tensor,
    D: Tensor | None = None,
    z: Tensor | None = None,
    dt_bias: Tensor | None = None,
    dt_softplus: bool = False,
    state_batch_indices: Tensor | None = None,
    intermediate_ssm_states: Tensor | None = None,
) -> Tensor:
    """A decode step, in place. x and dt are [requests, heads, size], and A is a state's shape.

    In speculative decoding the drafted tokens are a second dimension, and each leaves its state.
    """
    slots, shape = state_batch_indices, x.shape
    if x.dim() == 3:
        x, dt, B, C = (tensor.unsqueeze(1) for tensor in (x, dt, B, C))
    bias = None if dt_bias is None else _unexpanded(dt_bias)
    dt, wide = _step_sizes(_unexpanded(dt), bias, dt_softplus, _NO_LIMIT), widened(x)
    decay, written = (dt.unsqueeze(-1) * _unexpanded(A)).exp(), (dt * wide).unsqueeze(-1)
    current, outputs = read_slots(state, slots).to(wide.dtype), []
    for token in range(x.shape[1]):
        b, c = (to_heads(t[:, token].to(wide.dtype), x.shape[2]).unsqueeze(2) for t in (B, C))
        current = torch.addcmul(current * decay[:, token], written[:, token], b)
        outputs.append((current * c).sum(-1))
        if intermediate_ssm_states is not None:
            write_steps(intermediate_ssm_states, slots, current.unsqueeze(1), token)
    write_slots(state, slots, current)
    y = torch.stack(outputs, 1)
    y = (y if D is None else y + D * wide).reshape(shape)
    y = y if z is None else y * functional.silu(widened(z))
    return without_padding(y.to(x.dtype), slots)


def _unexpanded(tensor: Tensor) -> Tensor:
    """Megatron expands each head's number to the state's size. Its exponential is needed once."""
    if tensor.dim() > 1 and tensor.stride(-1) == 0 and tensor.shape[-1] > 1:
        return _unexpanded(tensor[..., 0]).unsqueeze(-1)
    return tensor


def _step_sizes(
    dt: Tensor, bias: Tensor | None, softplus: bool, limit: tuple[float, float]
) -> Tensor:
    dt = widened(dt) if bias is None else widened(dt) + bias
    dt = functional.softplus(dt) if softplus else dt
    return dt if softplus and limit == _NO_LIMIT else dt.clamp(*limit)


def _first_states(given: Tensor | None, count: int, x: Tensor, B: Tensor) -> Tensor:
    return widened(x.new_zeros(count, *x.shape[-2:], B.shape[-1]) if given is None else given)


def _inputs(
    x: Tensor,
    dt: Tensor,
    log_decay: Tensor,
    B: Tensor,
    C: Tensor,
    D: Tensor | None,
    z: Tensor | None,
) -> list[Tensor]:
    """Those of a `MambaSpan`, which takes D for each token."""
    falls_back("mamba_chunk_scan_combined", "torch_npu has no kernel that trains it")
    heads = dt.shape[-1]
    skip = dt.new_zeros(heads, 1) if D is None else widened(D).reshape(heads, -1)
    return [x, dt, log_decay, B, C, skip.expand(*dt.shape, -1), *([] if z is None else [z])]
