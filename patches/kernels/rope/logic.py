"""Megatron's rotary embedding, with cos and sin computed once for all layers.

The two innermost functions are replaced. A framework that lays out its angles in another way
replaces them in turn, and its replacements run wherever they would on a GPU.
"""

from __future__ import annotations

import functools
import sys
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from npu_adapter.ops.memo import current, derived, mark_constant
from npu_adapter.ops.rope import rotate
from npu_adapter.patching import Original, bind, swapped

# For the storage of multimodal angles, the table before any cut. None if it is that table itself.
_of_each_token: WeakIdKeyDictionary = WeakIdKeyDictionary()


def apply_rotary_pos_emb(original: Original) -> Original:
    """Serves ``apply_rope_fusion``, which on a GPU passes the innermost functions by."""

    @functools.wraps(original)
    def apply(t: Tensor, freqs: Tensor, config: Any, *args: Any, **kwargs: Any) -> Tensor:
        if not config.apply_rope_fusion:
            return original(t, freqs, config, *args, **kwargs)
        call = bind(original, (t, freqs, config, *args), kwargs).arguments
        call["rotary_interleaved"] = config.rotary_interleaved
        if call.get("mla_rotary_interleaved") is None:
            call["mla_rotary_interleaved"] = config.multi_latent_attention
        return _rotate(call, call["cu_seqlens"] is not None)

    return apply


def apply_bshd(original: Original) -> Original:
    @functools.wraps(original)
    def apply(*args: Any, **kwargs: Any) -> Tensor:
        return _rotate(bind(original, args, kwargs).arguments, packed=False)

    return apply


def apply_thd(original: Original, *args: Any, **kwargs: Any) -> Tensor:
    call = bind(original, args, kwargs).arguments
    unpacked = original.__globals__["_apply_rotary_pos_emb_bshd"]
    if getattr(unpacked, "__wrapped__", None) is _stock_bshd():
        return _rotate(call, packed=True)
    (call["freqs"],) = _by_token(call, _uncut(call["freqs"]))
    for name in ("cu_seqlens", "cp_group", "max_seqlen"):
        call.pop(name, None)
    return unpacked(call.pop("t").unsqueeze(1), call.pop("freqs"), **call).squeeze(1)


def rotate_by_position(original: Original, table: str, *args: Any, **kwargs: Any) -> Tensor:
    """Megatron's dynamic context picks each token's angles anew, in every layer."""
    call = bind(original, args, kwargs)
    given = call.arguments
    if not given["config"].multi_latent_attention:  # There each layer has a table of its own.
        given[table] = _Table(given[table])
    return original(*call.args, **call.kwargs)


class _Table:
    """Gives all layers of a step the same rows, which therefore share their cos and sin."""

    def __init__(self, angles: Tensor) -> None:
        self._angles = angles

    def __getitem__(self, positions: Tensor) -> Tensor:
        angles = self._angles
        return derived(positions, "angles", lambda: angles[positions], also=[angles])


def marking_tables(original: Original) -> Callable[..., Any]:
    """Megatron caches the angles that it makes, so their cos and sin may be cached as long."""

    @functools.wraps(original)
    def forward(*args: Any, **kwargs: Any) -> Any:
        result = original(*args, **kwargs)
        mark_constant(result[0] if isinstance(result, tuple) else result)
        return result

    methods = ("cache_clear", "cache_info", "cache_parameters")
    vars(forward).update({n: getattr(original, n) for n in methods if hasattr(original, n)})
    return forward


def multimodal_angles(original: Callable[..., Tensor], *args: Any, **kwargs: Any) -> Tensor:
    """These have a row for each token, which their shape need not show. Up to 0.20 they are also
    cut for context parallelism as one sequence, while a pack is cut document by document."""
    module, whole = sys.modules[original.__module__], None
    cut = module.get_pos_emb_on_this_cp_rank

    def keep_and_cut(angles: Tensor, dim: int, *group: Any) -> Tensor:
        nonlocal whole
        whole = angles
        return cut(angles, 0, *group)  # 0.12 names the batch's dimension.

    with swapped(module, get_pos_emb_on_this_cp_rank=keep_and_cut):
        angles = original(*args, **kwargs)
    _of_each_token[angles.untyped_storage()] = whole
    return angles


def _uncut(angles: Tensor) -> Tensor:
    whole = _of_each_token.get(angles.untyped_storage())
    return angles if whole is None else whole


@functools.cache
def _stock_bshd() -> Any:
    import npu_adapter

    module = "megatron.core.models.common.embeddings.rope_utils"
    return npu_adapter.original(f"{module}:_apply_rotary_pos_emb_bshd")


def _rotate(call: dict[str, Any], packed: bool) -> Tensor:
    """`call` has the arguments under Megatron's names. Older releases lack some."""
    t, freqs, mscale = call["t"], call["freqs"], call["mscale"]
    width = freqs.shape[-1]
    if width % 2 or width > t.shape[-1]:
        raise ValueError(
            f"Rotary embedding got {width} angles for heads of size {t.shape[-1]}. Choose "
            "kv_channels and rotary_percent so that the number is even and no larger."
        )
    # The kernel takes factors up to 1 only, so a larger YaRN scale is applied after it.
    folded, remaining = (mscale, 1.0) if abs(mscale) <= 1 else (1.0, mscale)
    cos, sin = _tables(
        _uncut(freqs) if packed else freqs, t.dtype, folded, call.get("inverse", False)
    )
    if packed:
        cos, sin = _by_token(call, cos, sin)
    x = t.unsqueeze(1) if t.dim() == 3 and cos.dim() == 4 else t
    x, rest = (x, None) if width == x.shape[-1] else x.split([width, x.shape[-1] - width], -1)
    if (latent := call.get("multi_latent_attention")) is None:
        latent = call.get("mla_rotary_interleaved")
    if latent:
        x = _transpose_last(x, width // 2, 2)
    x = rotate(x, cos, sin, call["rotary_interleaved"])
    if latent and call.get("mla_output_remove_interleaving"):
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
        cos, sin = freqs.cos(), freqs.sin()
        if scale != 1 or inverse:
            cos, sin = cos * scale, sin * (-scale if inverse else scale)
        return cos.to(dtype), sin.to(dtype)

    return derived(freqs, ("cos and sin", dtype, scale, inverse), compute)


def _by_token(call: dict[str, Any], *tables: Tensor) -> list[Tensor]:
    """The rows for this rank's packed tokens. Within a model, the host does not wait for them."""
    cu_seqlens, group = call["cu_seqlens"], call.get("cp_group")
    if group is None:
        from megatron.core import parallel_state

        group = parallel_state.get_context_parallel_group()
    tokens, rows, longest = len(call["t"]), len(tables[0]), call.get("max_seqlen")
    if call["freqs"].untyped_storage() in _of_each_token:
        if rows == tokens:
            return list(tables)
        if rows != tokens * group.size():
            raise ValueError(
                f"Multimodal RoPE got {rows} positions for a pack of {tokens * group.size()} "
                "tokens. Give position_ids for every token, padding included."
            )
        longest = 0  # So that no sequence restarts.
    if current() is None:  # Otherwise attention checks, which has the lengths on the host.
        _check_lengths(cu_seqlens, rows)
    layout = (tokens, rows, longest, group.size(), group.rank())

    def gather() -> list[Tensor]:
        index = derived(cu_seqlens, ("positions", layout), lambda: _positions(cu_seqlens, *layout))
        return [table.index_select(0, index.to(table.device)) for table in tables]

    return derived(cu_seqlens, ("rows by token", layout), gather, also=tables)


def _check_lengths(cu_seqlens: Tensor, rows: int) -> None:
    if (longest := max(cu_seqlens.diff().tolist(), default=0)) > rows:
        raise ValueError(
            f"A packed sequence has {longest} tokens, but rotary embedding got angles for {rows}. "
            "Set max_seqlen_q and max_seqlen_kv to the length of the longest sequence."
        )


def _positions(
    cu_seqlens: Tensor, tokens: int, rows: int, longest: int | None, ranks: int, rank: int
) -> Tensor:
    offsets = cu_seqlens.long()
    index = torch.arange(tokens, device=offsets.device)
    local_offsets = offsets // ranks
    inner = local_offsets[1:-1].clamp(max=tokens)  # searchsorted would run on the AI CPU.
    starts = offsets.new_zeros(tokens + 1, dtype=torch.int32)
    starts.scatter_add_(0, inner, torch.ones_like(inner, dtype=torch.int32))
    sequence = starts[:-1].cumsum(0, dtype=torch.int32)
    start = offsets.index_select(0, sequence)
    position = index - start // ranks
    if ranks > 1:
        # A rank holds two chunks of each sequence: its own from the front, and from the back.
        length = offsets.index_select(0, sequence + 1) - start
        chunk = length // (2 * ranks)
        position += torch.where(position < chunk, rank * chunk, length - (rank + 2) * chunk)
    # Megatron's own rule: a table with a row for every token of the pack does not restart.
    if longest is None:
        position += start if rows == tokens * ranks else start * (offsets[-1] == rows)
    elif rows > longest:
        position += start
    # Padding may reach beyond the table, whose length is that of the longest real sequence.
    return position.clamp(max=rows - 1) * (index < local_offsets[-1])
