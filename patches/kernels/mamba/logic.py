"""Places where Megatron's Mamba mixer loses a sequence's state in silence, or runs Triton."""

from __future__ import annotations

import copy
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from npu_adapter.ops.ssm.convolution import causal_conv1d_varlen_carry_states
from npu_adapter.ops.ssm.packed import read_bounds, sequence_numbers
from npu_adapter.ops.ssm.slots import read_slots, write_slots
from npu_adapter.patching.in_call import bind


def train_packed(
    original: Callable[..., Tensor],
    self: Any,
    zxBCdt: Tensor,
    packed_seq_params: Any = None,
) -> Tensor:
    """Without ``total_tokens`` the parameters have no ``seq_idx``, and no state would be reset."""
    packed = packed_seq_params
    if packed is not None and packed.seq_idx is None and packed.qkv_format == "thd":
        padded, (tokens, batch, _) = packed.cu_seqlens_q_padded, zxBCdt.shape
        bounds = read_bounds(packed.cu_seqlens_q if padded is None else padded, batch, tokens)
        packed = copy.copy(packed)
        packed.seq_idx = sequence_numbers(bounds, tokens, zxBCdt.device)
    return original(self, zxBCdt, packed)


def decode(original: Callable[..., Tensor], *args: Any, **kwargs: Any) -> Tensor:
    """A static batch arrives as [1, batch], and would be taken for the tokens of one request."""
    call = bind(original, args, kwargs)
    if call.arguments["batch_indices"] is not None:
        return original(*args, **kwargs)
    call.arguments["zxBCdt"] = call.arguments["zxBCdt"].transpose(0, 1)
    return original(*call.args, **call.kwargs).transpose(0, 1)


def prefill(original: Callable[..., Tensor], *args: Any, **kwargs: Any) -> Tensor:
    """A prompt's piece that is shorter than the filter would push zeros into the state."""
    given = bind(original, args, kwargs).arguments
    cache, slots, projected = given["conv_state"], given["batch_indices"], given["zxBCdt"]
    # On 0.16 only a chunked prefill goes on from a state, and it comes alone.
    if slots is None or not given.get("is_chunked_prefill", True):
        return original(*args, **kwargs)
    start, bounds = given["self"].cp.d_inner_local_tpcp, given["cu_seqlens"]
    states = causal_conv1d_varlen_carry_states(
        projected[:, 0, start : start + cache.shape[1]],
        torch.tensor([0, len(projected)]) if bounds is None else bounds,
        read_slots(cache, slots),
    )
    output = original(*args, **kwargs)
    write_slots(cache, slots, states)
    return output


def scatter_intermediate_ssm(
    states: Tensor, chunk_indices: Tensor, real_count_gpu: Tensor, out: Tensor
) -> None:
    """For prefix caching: copies the states after the chosen chunks."""
    count = int(real_count_gpu)
    out[:count] = states.index_select(0, chunk_indices[:count])


def scatter_intermediate_conv(
    src: Tensor, abs_positions: Tensor, real_count_gpu: Tensor, out: Tensor, d_conv: int
) -> None:
    """For prefix caching: copies the `d_conv` inputs before each position."""
    count = int(real_count_gpu)
    places = abs_positions[:count, None] + torch.arange(-d_conv, 0, device=src.device)
    windows = src[0].index_select(0, places.clamp(0, src.shape[1] - 1).flatten())
    out[:count] = windows.view(count, d_conv, src.shape[2]).transpose(1, 2)
