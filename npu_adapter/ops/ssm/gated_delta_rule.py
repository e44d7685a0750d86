"""The gated delta rule (arXiv 2412.06464), with flash-linear-attention's arguments.

For each head, with a state S of [key size, value size]:

    S = exp(g) S;    S = S + beta k (v - S'k)';    o = S'q

Queries, keys and values are [batch, tokens, heads, size]; g and beta are [batch, tokens, heads].
"""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from npu_adapter.ops.fallback import falls_back
from npu_adapter.ops.norm import rms_norm
from npu_adapter.ops.ssm import fla_kernels
from npu_adapter.ops.ssm.chunks import CHUNK, scan, to_heads, widened, without_autocast
from npu_adapter.ops.ssm.delta_span import EPS, DeltaSpan, inverse_length
from npu_adapter.ops.ssm.fla_kernels import Bounds
from npu_adapter.ops.ssm.packed import forget_at_starts, read_bounds, scan_each, sequence_numbers
from npu_adapter.ops.ssm.slots import read_slots, without_padding, write_slots

_FLAS_LARGEST_KEY = 256


def l2norm(x: Tensor, eps: float = EPS) -> Tensor:
    on_fla = x.dim() > 1 and fla_kernels.takes("fla_l2norm", x)
    return (_fla_l2norm if on_fla else _l2norm)(None, x, eps)


def _l2norm(_: Bounds, x: Tensor, eps: float) -> Tensor:
    size = x.shape[-1]
    gamma = x.new_full((size,), size**-0.5, dtype=torch.promote_types(x.dtype, torch.float32))
    return rms_norm(x, gamma, eps / size)


def _l2norm_of_fla(_: Bounds, x: Tensor, eps: float) -> Tensor:
    return fla_kernels.function_of("fla_l2norm")(x, eps=eps)


_fla_l2norm = fla_kernels.guarded("fla_l2norm", _l2norm_of_fla, _l2norm, ["x"])


def chunk_gated_delta_rule(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    g: Tensor,
    beta: Tensor,
    scale: float | None = None,
    initial_state: Tensor | None = None,
    output_final_state: bool = False,
    use_qk_l2norm_in_kernel: bool = False,
    cu_seqlens: Tensor | Sequence[int] | None = None,
    *,
    use_gate_in_kernel: bool = False,
    A_log: Tensor | None = None,
    dt_bias: Tensor | None = None,
    use_beta_sigmoid_in_kernel: bool = False,
) -> tuple[Tensor, Tensor | None]:
    """Return the outputs in the values' dtype and, if asked, each sequence's float32 state."""
    batch, tokens, heads, _ = v.shape
    if q.shape != k.shape or k.shape[:2] != v.shape[:2] or not g.shape == beta.shape == v.shape[:3]:
        raise ValueError(
            "q, k and v must be [batch, tokens, heads, size], and g and beta [batch, tokens, heads]"
            f", but they are {', '.join(str(tuple(t.shape)) for t in (q, k, v, g, beta))}."
        )
    g = widened(g)
    if use_gate_in_kernel:
        if A_log is None:
            raise ValueError("use_gate_in_kernel needs A_log.")
        g = -widened(A_log).exp() * functional.softplus(g if dt_bias is None else g + dt_bias)
    if use_beta_sigmoid_in_kernel:
        beta = widened(beta).sigmoid()
    scale = k.shape[-1] ** -0.5 if scale is None else scale
    bounds = None if cu_seqlens is None else read_bounds(cu_seqlens, batch, tokens)
    inputs, options = (v, q, k, g, beta), (scale, use_qk_l2norm_in_kernel)
    is_stateless = initial_state is None and not output_final_state
    fits_fla = k.shape[-1] <= _FLAS_LARGEST_KEY and not (k.shape[-1] % 2 or v.shape[-1] % 2)
    if is_stateless and fits_fla and fla_kernels.takes("fla_delta_rule", v):
        return _fla_rule(bounds, *inputs, *options), None
    falls_back("chunk_gated_delta_rule", "torch_npu has no kernel that trains it")
    if is_stateless:
        return _rule(bounds, *inputs, *options), None

    if initial_state is None:
        sequences = batch if bounds is None else len(bounds) - 1
        initial_state = v.new_zeros(sequences, heads, k.shape[-1], v.shape[-1])
    recurrence, state = functools.partial(DeltaSpan, *options), widened(initial_state)
    if bounds is not None:
        output, final, _ = scan_each(recurrence, inputs, state, bounds, _chunk(k))
    elif tokens == 1:
        output, final = _one_token(*options, state, *inputs)
    else:
        output, states = scan(recurrence, inputs, state, _chunk(k))
        final = states[:, :, -1]
    return output, final if output_final_state else None


def _chunk(k: Tensor) -> int:
    """More tokens than a key has channels overwrite each other's values within the chunk. The terms
    of the decay's gradient then cancel, and it loses nearly a bit."""
    return CHUNK if k.shape[-1] >= CHUNK else CHUNK // 2


def _rule(
    bounds: Bounds, v: Tensor, q: Tensor, k: Tensor, g: Tensor, beta: Tensor, *options: Any
) -> Tensor:
    batch, tokens, heads, size = v.shape
    if bounds is not None:
        g = forget_at_starts(g, sequence_numbers(bounds, tokens, g.device))
    state = widened(v.new_zeros(batch, heads, k.shape[-1], size))
    return scan(functools.partial(DeltaSpan, *options), (v, q, k, g, beta), state, _chunk(k))[0]


def _rule_of_fla(
    bounds: Bounds, v: Tensor, q: Tensor, k: Tensor, g: Tensor, beta: Tensor, *options: Any
) -> Tensor:
    named = dict(zip(("scale", "use_qk_l2norm_in_kernel"), options, strict=True))
    rule = fla_kernels.function_of("fla_delta_rule")
    return rule(q, k, v, g=g, beta=beta, cu_seqlens=fla_kernels.cu_seqlens(bounds, v), **named)[0]


_fla_rule = fla_kernels.guarded("fla_delta_rule", _rule_of_fla, _rule, ["v", "q", "k", "g", "beta"])


def update_slots(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    g: Tensor,
    beta: Tensor,
    *,
    state: Tensor,
    state_indices: Tensor,
    A_log: Tensor | None = None,
    **options: Any,
) -> tuple[Tensor, Tensor]:
    """Megatron's ``fused_recurrent_gated_delta_rule_update``: a decode step, in place."""
    options |= {"A_log": A_log, "use_gate_in_kernel": A_log is not None}
    initial = read_slots(state, state_indices)
    output, final = chunk_gated_delta_rule(
        q, k, v, g, beta, initial_state=initial, output_final_state=True, **options
    )
    assert final is not None
    write_slots(state, state_indices, final)
    return without_padding(output, state_indices), state


def _one_token(
    scale: float,
    normalize: bool,
    state: Tensor,
    v: Tensor,
    q: Tensor,
    k: Tensor,
    g: Tensor,
    beta: Tensor,
) -> tuple[Tensor, Tensor]:
    """A decode step is the definition itself."""
    q, k = (to_heads(t.transpose(1, 2).to(state.dtype), v.shape[2]) for t in (q, k))
    if normalize:
        q, k = (t * inverse_length(t) for t in (q, k))
    g, beta = (t.transpose(1, 2).unsqueeze(-1).to(state.dtype) for t in (g, beta))
    with without_autocast(state):
        state = state * g.exp()
        state = torch.addcmul(state, k.mT, beta * (v.transpose(1, 2) - k @ state))
        return ((q * scale) @ state).transpose(1, 2).to(v.dtype), state
