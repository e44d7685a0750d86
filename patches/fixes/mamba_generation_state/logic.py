"""The states of the Mamba mixer while it generates."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from npu_adapter.ops.ssm.convolution import causal_conv1d_varlen_carry_states
from npu_adapter.ops.ssm.slots import read_slots, write_slots
from npu_adapter.patching import bind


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
