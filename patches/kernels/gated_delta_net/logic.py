"""What Megatron's gated delta net lacks besides kernels: packed sequences and generation.

Megatron's own forward always runs. It is only handed kernels that know about the sequences.
"""

from __future__ import annotations

import contextlib
import functools
import sys
from collections.abc import Iterator
from types import SimpleNamespace
from typing import Any

from torch import Tensor

from npu_adapter.errors import UnsupportedError
from npu_adapter.ops.ssm.convolution import causal_conv1d
from npu_adapter.ops.ssm.gated_delta_rule import chunk_gated_delta_rule
from npu_adapter.ops.ssm.packed import read_bounds
from npu_adapter.ops.ssm.slots import write_slots
from npu_adapter.patches.kernels.gated_delta_net.delta_states import States, states_for
from npu_adapter.patching import Original, bind, swapped

_SILU = ("silu", "swish")


def forward(original: Original, self: Any, *args: Any, **kwargs: Any) -> Any:
    call = bind(original, (self, *args), kwargs)
    given, module = call.arguments, sys.modules[original.__module__]
    context = given["inference_context"] or given["inference_params"]
    packed, tokens = given["packed_seq_params"], len(given["hidden_states"]) * self.sp_size
    batch = given["hidden_states"].shape[1]
    has_packing = not hasattr(module, "causal_conv1d_fn")  # That kernel left in 0.18.

    if context is not None and not _megatron_generates(self, context):
        if self.config.context_parallel_size > 1:
            raise UnsupportedError("A gated delta net generates with context_parallel_size=1 only.")
        states = states_for(self, context, batch)
    elif not has_packing and (packed is not None or self.activation not in _SILU):
        states = States(_bounds(packed, batch, tokens))
    else:
        return original(self, *args, **kwargs)
    given.update(inference_context=None, inference_params=None, packed_seq_params=None)
    with _kernels_that_know(states, self, module):
        return original(*call.args, **call.kwargs)


def _megatron_generates(layer: Any, context: Any) -> bool:
    """Its dynamic engine keeps the states since 0.20, but only those of a HybridModel."""
    can = hasattr(layer, "ssm_dynamic_inference") and context.is_dynamic_batching()
    return can and context.is_hybrid_model


def _bounds(packed: Any, batch: int, tokens: int) -> list[int] | None:
    if packed is None or packed.qkv_format != "thd":
        return None
    padded = packed.cu_seqlens_q_padded
    return read_bounds(packed.cu_seqlens_q if padded is None else padded, batch, tokens)


@contextlib.contextmanager
def _kernels_that_know(states: States, layer: Any, module: Any) -> Iterator[None]:
    convolve = functools.partial(_convolve, states, layer.act_fn)
    rule = functools.partial(_apply_rule, states)
    kernels = {
        "causal_conv1d": lambda x, **filters: (convolve(x, **filters), None),
        "causal_conv1d_fn": lambda x, **filters: convolve(x.mT, **filters).mT,
        "chunk_gated_delta_rule": rule,
        "InferenceMode": SimpleNamespace(is_active=lambda: False),
    }
    with (
        swapped(module, **kernels),
        swapped(layer, gated_delta_rule=rule, activation="silu"),
        # Megatron's deterministic route takes no states. These kernels are deterministic too.
        swapped(layer.config, deterministic_mode=False),
    ):
        yield


def _convolve(
    states: States, activate: Any, x: Tensor, weight: Tensor, bias: Tensor | None, **_: Any
) -> Tensor:
    is_silu = activate.__name__ in _SILU
    output, final = causal_conv1d(
        x, weight, bias, activation="silu" if is_silu else None, **states.arguments("convolution")
    )
    states.keep("convolution", final)
    return output if is_silu else activate(output)


def _apply_rule(states: States, *args: Any, **kwargs: Any) -> tuple[Tensor, None]:
    output, final = chunk_gated_delta_rule(*args, **{**kwargs, **states.arguments("rule")})
    states.keep("rule", final)
    return output, None


def prefill_slots(
    *,
    num_householder: int,
    state: Tensor,
    state_indices: Tensor,
    chunk_indices: Tensor | None = None,
    chunk_indices_dp: Tensor | None = None,
    chunk_offsets: Tensor | None = None,
    **inputs: Any,
) -> tuple[Tensor, Tensor]:
    """Megatron's ``chunk_gated_delta_product_varlen``, as the gated delta net calls it."""
    assert num_householder == 1
    output, final = chunk_gated_delta_rule(**inputs, output_final_state=True)
    assert final is not None
    write_slots(state, state_indices, final)
    return output, state
