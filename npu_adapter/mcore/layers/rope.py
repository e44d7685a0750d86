"""Megatron's ``apply_rotary_pos_emb``, with cos and sin computed once for all layers."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from npu_adapter.ops.memo import derived
from npu_adapter.ops.rope import rotate
from npu_adapter.patching.in_call import signature_of

_UPSTREAMS_DEFAULT = object()


def apply_rotary_pos_emb(
    original: Callable[..., Any],
    t: Tensor,
    freqs: Tensor,
    config: Any,
    cu_seqlens: Tensor | None = None,
    mscale: float = 1.0,
    cp_group: Any = None,
    mla_rotary_interleaved: Any = _UPSTREAMS_DEFAULT,
    inverse: bool = False,
    mla_output_remove_interleaving: bool = False,
    max_seqlen: int | None = None,
) -> Tensor:
    width = freqs.shape[-1]
    if width % 2 or width > t.shape[-1]:
        raise ValueError(
            f"Rotary embedding got {width} angles for heads of size {t.shape[-1]}. Choose "
            "kv_channels and rotary_percent so that the number is even and no larger."
        )
    # The kernel takes factors up to 1 only, so a larger YaRN scale is applied after it.
    folded, remaining = (mscale, 1.0) if abs(mscale) <= 1 else (1.0, mscale)
    cos, sin = _tables(freqs, t.dtype, folded, inverse)
    if cu_seqlens is not None:
        cos, sin = _by_token(cos, sin, cu_seqlens, len(t), cp_group, max_seqlen)
    x = t.unsqueeze(1) if t.dim() == 3 and cos.dim() == 4 else t
    x, rest = (x, None) if width == x.shape[-1] else x.split([width, x.shape[-1] - width], -1)
    if mla_rotary_interleaved is _UPSTREAMS_DEFAULT:
        # None lets the config decide, as it did before 0.19 gave callers the choice.
        choice = signature_of(original).parameters.get("mla_rotary_interleaved")
        mla_rotary_interleaved = choice and choice.default
    if mla_rotary_interleaved is None:
        mla_rotary_interleaved = config.multi_latent_attention
    if mla_rotary_interleaved:
        x = _transpose_last(x, width // 2, 2)
    x = rotate(x, cos, sin, config.rotary_interleaved)
    if mla_rotary_interleaved and mla_output_remove_interleaving:
        x = _transpose_last(x, 2, width // 2)
    if remaining != 1:
        x = x * remaining
    return (x if rest is None else torch.cat([x, rest], -1)).view(t.shape)


def _transpose_last(x: Tensor, rows: int, columns: int) -> Tensor:
    return x.unflatten(-1, (rows, columns)).mT.flatten(-2)


def _tables(
    freqs: Tensor, dtype: torch.dtype, scale: float, inverse: bool
) -> tuple[Tensor, Tensor]:
    def compute() -> tuple[Tensor, Tensor]:
        sin_scale = -scale if inverse else scale
        return (freqs.cos() * scale).to(dtype), (freqs.sin() * sin_scale).to(dtype)

    return derived(freqs, ("cos and sin", dtype, scale, inverse), compute)


def _by_token(
    cos: Tensor, sin: Tensor, cu_seqlens: Tensor, tokens: int, group: Any, longest: int | None
) -> tuple[Tensor, Tensor]:
    """The rows for this rank's packed tokens. The host never reads `cu_seqlens`."""
    if group is None:
        from megatron.core import parallel_state

        group = parallel_state.get_context_parallel_group()
    layout = (tokens, len(cos), longest, group.size(), group.rank())

    def gather() -> tuple[Tensor, Tensor]:
        rows = derived(cu_seqlens, ("positions", layout), lambda: _positions(cu_seqlens, *layout))
        rows = rows.to(cos.device)
        return cos.index_select(0, rows), sin.index_select(0, rows)

    return derived(cu_seqlens, ("packed cos and sin", layout), gather, also=(cos, sin))


def _positions(
    cu_seqlens: Tensor, tokens: int, rows: int, longest: int | None, ranks: int, rank: int
) -> Tensor:
    offsets = cu_seqlens.long()
    index = torch.arange(tokens, device=offsets.device)
    local_offsets = offsets // ranks
    sequence = torch.searchsorted(local_offsets, index, right=True).clamp(1, len(offsets) - 1) - 1
    start = offsets.index_select(0, sequence)
    position = index - start // ranks
    if ranks > 1:
        # A rank holds two chunks of each sequence: its own from the front, and from the back.
        length = offsets.index_select(0, sequence + 1) - start
        chunk = length // (2 * ranks)
        position += torch.where(position < chunk, rank * chunk, length - (rank + 2) * chunk)
    # A table with a row for every token of the pack does not restart with each sequence.
    if longest is None:
        position += start * (offsets[-1] == rows)
    else:
        position = (position + start if rows > longest else position).clamp(max=rows - 1)
    return position * (index < local_offsets[-1])
