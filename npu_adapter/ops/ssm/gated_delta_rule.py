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

from npu_adapter.ops.norm import rms_norm
from npu_adapter.ops.ssm.chunks import decays, scan, to_heads, widened
from npu_adapter.ops.ssm.packed import forget_at_starts, read_bounds, scan_each, sequence_numbers
from npu_adapter.ops.ssm.slots import read_slots, without_padding, write_slots

_EPS = 1e-6


def l2norm(x: Tensor, eps: float = _EPS) -> Tensor:
    size = x.shape[-1]
    gamma = x.new_full((size,), size**-0.5, dtype=torch.promote_types(x.dtype, torch.float32))
    return rms_norm(x, gamma, eps / size)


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
    recurrence = functools.partial(_recurrence, scale, use_qk_l2norm_in_kernel)

    bounds = None if cu_seqlens is None else read_bounds(cu_seqlens, batch, tokens)
    if bounds is not None and initial_state is None and not output_final_state:
        g, bounds = forget_at_starts(g, sequence_numbers(bounds, tokens, g.device)), None
    if initial_state is None:
        sequences = batch if bounds is None else len(bounds) - 1
        initial_state = v.new_zeros(sequences, heads, k.shape[-1], v.shape[-1])
    inputs, state = (v, q, k, g, beta), widened(initial_state)
    if bounds is None:
        output, states = scan(recurrence, inputs, state)
        final = states[:, :, -1]
    else:
        output, final, _ = scan_each(recurrence, inputs, state, bounds)
    return output, final if output_final_state else None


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


def _recurrence(
    scale: float,
    normalize: bool,
    state: Tensor,
    v: Tensor,
    q: Tensor,
    k: Tensor,
    g: Tensor,
    beta: Tensor,
) -> tuple[Tensor, Tensor]:
    if normalize:
        q, k = (t * (t.square().sum(-1, keepdim=True) + _EPS).rsqrt() for t in (q, k))
    q, k, beta = to_heads(q * scale, v.shape[1]), to_heads(k, v.shape[1]), beta.unsqueeze(-1)
    if v.shape[2:4] == (1, 1):  # A decode step is the definition itself.
        state = state.unsqueeze(2) * g.exp().unsqueeze(-1)
        state = torch.addcmul(state, k.mT, beta * (v - k @ state))
        return q @ state, state

    between, from_start = decays(g)
    from_start = from_start.unsqueeze(-1)
    # What a token writes depends on what the chunk's earlier tokens wrote: a triangular system.
    # Its solution is `written - erased @ S`, for the state S with which the chunk begins.
    solver = _UnitLowerInverse.apply((k @ k.mT) * between * beta)
    written, erased = solver @ (v * beta), solver @ (k * (beta * from_start))

    # So a chunk is an affine map of the state, and the loop is one launch for each.
    at_end = (k * between[..., -1, :].unsqueeze(-1)).mT
    identity = torch.eye(k.shape[-1], dtype=k.dtype, device=k.device)
    maps = from_start[..., -1:, :] * identity - at_end @ erased, at_end @ written
    passed = [state.flatten(0, 1)]
    for matrix, offset in zip(*map(_chunks_first, maps), strict=True):
        passed.append(torch.baddbmm(offset, matrix, passed[-1]))
    states = torch.stack(passed, 1).unflatten(0, state.shape[:2])

    entering = states[:, :, :-1].contiguous()
    within = ((q @ k.mT) * between) @ (written - erased @ entering)
    return (q * from_start) @ entering + within, states[:, :, 1:]


def _chunks_first(tensor: Tensor) -> Sequence[Tensor]:
    return tensor.flatten(0, 1).transpose(0, 1).contiguous().unbind()


class _UnitLowerInverse(torch.autograd.Function):
    """The inverse of I + the strictly lower triangle, by inverting ever larger diagonal blocks.

    CANN solves triangular systems only on the AI CPU. The shorter product (I - A)(I + A^2)...
    cancels terms of 1e17 when a chunk's keys are alike, as those of a repeated token are.
    """

    @staticmethod
    def forward(ctx: Any, matrix: Tensor) -> Tensor:
        inverse, *corners = _block_masks(matrix.shape[-1], matrix.device, matrix.dtype)
        inverse = inverse - matrix * corners[0]
        for corner in corners[1:]:
            inverse = inverse - inverse @ (matrix * corner) @ inverse
        ctx.save_for_backward(inverse)
        return inverse

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Tensor:
        (inverse,) = ctx.saved_tensors
        return -(inverse.mT @ grad @ inverse.mT).tril(-1)


@functools.cache
def _block_masks(size: int, device: torch.device, dtype: torch.dtype) -> Sequence[Tensor]:
    """The identity, then the lower left corners of the diagonal blocks of 2, 4, ... `size`."""
    levels = [[(i ^ j).bit_length() if i >= j else -1 for j in range(size)] for i in range(size)]
    masks = [torch.tensor(levels) == level for level in range(size.bit_length())]
    return [mask.to(device, dtype) for mask in masks]
