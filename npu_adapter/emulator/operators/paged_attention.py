"""``npu_fused_infer_attention_score``. It has no backward."""

from __future__ import annotations

from itertools import pairwise
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor

from npu_adapter.emulator.chips import A5
from npu_adapter.emulator.operators.definition import define, require
from npu_adapter.emulator.operators.pages import BEFORE_A5, plugin_page, transformer_page
from npu_adapter.emulator.operators.strides import count_hidden_copies

_NAME = "npu_fused_infer_attention_score"
_SCHEMA = (
    "Tensor query, Tensor key, Tensor value, *, Tensor? pse_shift=None, Tensor? atten_mask=None, "
    "SymInt[]? actual_seq_lengths=None, SymInt[]? actual_seq_lengths_kv=None, "
    "Tensor? dequant_scale1=None, Tensor? quant_scale1=None, Tensor? dequant_scale2=None, "
    "Tensor? quant_scale2=None, Tensor? quant_offset2=None, Tensor? antiquant_scale=None, "
    "Tensor? antiquant_offset=None, Tensor? key_antiquant_scale=None, "
    "Tensor? key_antiquant_offset=None, Tensor? value_antiquant_scale=None, "
    "Tensor? value_antiquant_offset=None, Tensor? block_table=None, "
    "Tensor? query_padding_size=None, Tensor? kv_padding_size=None, "
    "Tensor? key_shared_prefix=None, Tensor? value_shared_prefix=None, "
    "SymInt[]? actual_shared_prefix_len=None, Tensor? query_rope=None, Tensor? key_rope=None, "
    "Tensor? key_rope_antiquant_scale=None, int num_heads=1, float scale=1.0, "
    'int pre_tokens=2147483647, int next_tokens=2147483647, str input_layout="BSH", '
    "int num_key_value_heads=0, int sparse_mode=0, int inner_precise=0, int block_size=0, "
    "int antiquant_mode=0, int key_antiquant_mode=0, int value_antiquant_mode=0, "
    "bool softmax_lse_flag=False"
)
_FOLDER = "attention/fused_infer_attention_score"
_need = plugin_page(_NAME).require
# torch_npu calls the first on an A2 or A3, and the second on an A5.
_V3 = transformer_page(_NAME, "0fbd41b", _FOLDER, "FusedInferAttentionScoreV3")
_V5 = transformer_page(_NAME, "05b365c", _FOLDER, "FusedInferAttentionScoreV5")


def _by_head(x: Tensor, layout: str, heads: int) -> Tensor:
    """``[b, s, n, d]``, or ``[t, n, d]``."""
    _need(x.dim() == len(layout), f"{list(x.shape)} does not have the layout {layout}")
    if layout == "BSH":
        _need(x.shape[-1] % heads == 0, f"H of {list(x.shape)} does not divide by {heads} heads")
        return x.unflatten(-1, (heads, -1))
    x = x.transpose(1, 2) if layout == "BNSD" else x
    _need(x.shape[-2] == heads, f"N is {x.shape[-2]}, but {heads} heads were named")
    return x


def _operands(query: Tensor, key: Tensor, value: Tensor, call: Any) -> tuple[Tensor, ...]:
    layout, heads = call.input_layout, call.num_heads
    groups = call.num_key_value_heads or heads
    require(layout in ("BSH", "BSND", "BNSD", "TND"), f"the emulator lacks the layout {layout}")
    for name, given in vars(call).items():
        known = name in ("query", "key", "value", "atten_mask", "block_table")
        require(known or not isinstance(given, Tensor), f"the emulator lacks {name}")
    _need(
        query.dtype == key.dtype == value.dtype and query.dtype in (torch.float16, torch.bfloat16),
        "query, key and value must all be float16 or all be bfloat16",
    )
    _need(heads > 0 and heads % groups == 0, "the heads must be a multiple of the key heads")
    _need(heads <= 256, "there must be 1 to 256 heads", on=BEFORE_A5)
    _need(heads // groups <= 64, "1 to 64 heads may share a key head", on=BEFORE_A5)
    stored = layout
    if call.block_table is not None:
        stored = "BNSD" if key.dim() == 4 and layout in ("BNSD", "TND") else "BSH"
    q, k, v = _by_head(query, layout, heads), *(_by_head(x, stored, groups) for x in (key, value))
    _need(q.shape[-1] == k.shape[-1], "query and key must have one head size")
    _need(q.shape[-1] <= 512 and q.shape[-1] % 16 == 0, "D must be a multiple of 16, up to 512")
    if layout == "TND":
        widths = q.shape[-1], v.shape[-1]
        fits = widths == (192, 128) or widths[0] == widths[1] <= 256
        _V3.require(fits, "TND needs one D up to 256, or 192 and 128", on=BEFORE_A5)
    else:
        _need(k.shape == v.shape, "key and value must have one shape")
    if call.block_table is not None:
        size, step = call.block_size, 16 if layout == "TND" or _is_decode(q) else 128
        _need(0 < size <= 512 and size % step == 0, f"block_size must be {step}n, up to 512")
        _V3.require(layout != "TND" or size <= 128, "TND takes blocks up to 128", on=BEFORE_A5)
        _need(k.shape[1] == size, "the cache's blocks do not have block_size rows")
        _need(stored == "BNSD" or key.shape[-1] <= 65535, "the cache's H must be at most 65535")
    _check_lengths(q, k, call)
    _check_mask(q, call)
    return q, k, v


def _is_decode(q: Tensor) -> bool:
    return q.dim() == 4 and q.shape[1] == 1


def _check_lengths(q: Tensor, k: Tensor, call: Any) -> None:
    queries = _spans(q, None if _is_decode(q) else call.actual_seq_lengths)
    most = 4096 if q.dim() == 3 else 65536
    _need(len(queries) <= most, f"at most {most} sequences")
    table, size, given = call.block_table, call.block_size, call.actual_seq_lengths_kv
    if table is None:
        lengths = [span.stop - span.start for span in _spans(k, given)]
        _need(len(lengths) == len(queries), "query and key must have one batch size")
    else:
        _need(table.dtype == torch.int32 and table.dim() == 2, "block_table must be 2-D int32")
        _need(len(table) == len(queries), "block_table needs a row for each sequence")
        _need(given, "a block table needs actual_seq_lengths_kv")
        lengths = _each(given, len(queries), table.shape[1] * size)
        blocks = sum(-(-length // size) for length in lengths)
        _need(blocks <= len(k), "the cache has fewer blocks than the sequences add up to")
    _V5.require(not given or len(given) == len(queries), "one key length for each", on=[A5])
    keys = k.shape[1] if table is None and k.dim() == 4 else max(lengths)
    _need(not _is_decode(q) or keys <= 262144, "a decode step takes 262144 keys")
    _need(max(keys, q.shape[-3]) <= 20 << 20, "sequences are limited to 20M tokens")


def _check_mask(q: Tensor, call: Any) -> None:
    """A decode step ignores the mode."""
    mask, mode = call.atten_mask, 1 if _is_decode(q) else call.sparse_mode
    _need(mode in range(5), "sparse_mode must be 0 to 4")
    _need(call.inner_precise in range(2 if _is_decode(q) else 4), "inner_precise is out of range")
    _V3.require(
        q.dim() == 4 or mode in ((0,) if mask is None else (3, 4)),
        "TND takes sparse_mode 0 without a mask, or 3 or 4 with one",
        on=BEFORE_A5,
    )
    if mask is None:
        _need(_is_decode(q) or mode == 0, f"sparse_mode {mode} needs atten_mask")
        return
    _need(mask.dtype in (torch.bool, torch.int8, torch.uint8), f"atten_mask cannot be {mask.dtype}")
    if mode >= 2:
        _need(mask.shape[-2:] == (2048, 2048), f"sparse_mode {mode} needs a 2048 x 2048 mask")
    else:
        _V5.require(mask.dim() > 2, "a full atten_mask needs a batch dimension", on=[A5])
        if call.block_table is not None:
            cached = call.block_table.shape[1] * call.block_size
            _need(mask.shape[-1] >= cached, "atten_mask must cover all blocks of the table")
    _V3.require(mode not in (0, 4) or call.pre_tokens + call.next_tokens >= 0, "the band is empty")


def _spans(x: Tensor, lengths: list[int] | None) -> list[slice]:
    """The rows of each sequence. Lengths are cumulative for ``[t, n, d]``."""
    if x.dim() == 4:
        return [slice(0, n) for n in _each(lengths or [x.shape[1]], len(x), x.shape[1])]
    ends = [0, *(lengths or ())]
    _need(
        lengths and ends == sorted(ends) and ends[-1] == len(x),
        "TND needs cumulative lengths that end at T",
    )
    return [slice(*pair) for pair in pairwise(ends)]


def _split(x: Tensor, lengths: list[int] | None) -> list[Tensor]:
    return [x[rows] if x.dim() == 3 else x[i, rows] for i, rows in enumerate(_spans(x, lengths))]


def _each(lengths: list[int], batch: int, limit: int) -> list[int]:
    _need(len(lengths) == 1 or len(lengths) >= batch, "give one length, or one for each sequence")
    _need(all(0 <= n <= limit for n in lengths), f"a length is outside [0, {limit}]")
    return (lengths * batch)[:batch]


def _from_blocks(cache: Tensor, batch: int, call: Any) -> list[Tensor]:
    table, size = call.block_table, call.block_size
    lengths = _each(call.actual_seq_lengths_kv, batch, table.shape[1] * size)
    blocks = [row[: -(-n // size)].long() for row, n in zip(table, lengths, strict=True)]
    used = torch.cat(blocks)
    # A card does not check this, and reads other memory.
    _need(((used >= 0) & (used < len(cache))).all(), "a block id is outside the cache")
    return [cache[ids].flatten(0, 1)[:n] for ids, n in zip(blocks, lengths, strict=True)]


def _hidden(index: int, queries: int, keys: int, is_decode: bool, call: Any) -> Tensor:
    """True where a key is hidden. A decode step ignores the mode and the band."""
    mask, mode = call.atten_mask, 1 if is_decode else call.sparse_mode
    if mask is None:
        return torch.zeros(queries, keys, dtype=torch.bool)
    ahead = torch.arange(keys) - torch.arange(queries)[:, None]
    if mode >= 3:
        ahead -= keys - queries
    outside = (ahead > call.next_tokens) | (ahead < -call.pre_tokens)
    if mode >= 2:
        return outside if mode == 4 else ahead > 0
    if mask.dim() == 2:
        mask = mask[:, None] if is_decode else mask[None]
    mask = mask[index if len(mask) > 1 else 0].flatten(0, -2)[:queries, :keys].bool()
    _need(mask.shape == (queries, keys), "atten_mask is smaller than the sequences")
    return mask if mode == 1 else mask | outside


def _allocate(query: Tensor, key: Tensor, value: Tensor, **given: Any) -> tuple[Tensor, Tensor]:
    call = SimpleNamespace(**given)
    q, _, v = _operands(query, key, value, call)
    width = v.shape[-1] * (call.num_heads if call.input_layout == "BSH" else 1)
    rows = q.shape[:2] if q.dim() == 3 else (len(q), call.num_heads, q.shape[1])
    lse_shape = (*rows, 1) if call.softmax_lse_flag else (0,)
    return q.new_zeros(*query.shape[:-1], width), q.new_zeros(lse_shape, dtype=torch.float32)


def _forward(query: Tensor, key: Tensor, value: Tensor, **given: Any) -> tuple[Tensor, Tensor]:
    call = SimpleNamespace(**given)
    q, k, v = _operands(query, key, value, call)
    count_hidden_copies(query, key, value)
    is_decode = _is_decode(q)
    lengths = None if is_decode else call.actual_seq_lengths
    queries = _split(q, lengths)
    if call.block_table is None:
        keys, values = (_split(x, call.actual_seq_lengths_kv) for x in (k, v))
    else:
        keys, values = (_from_blocks(x, len(queries), call) for x in (k, v))
    output, lse = _allocate(query, key, value, **{**given, "softmax_lse_flag": True})
    outputs = _split(_by_head(output, call.input_layout, call.num_heads), lengths)
    sums = _split(lse if q.dim() == 3 else lse.transpose(1, 2), lengths)
    for i, (rows, seen, mixed) in enumerate(zip(queries, keys, values, strict=True)):
        grouped = rows.float().unflatten(1, (seen.shape[1], -1))
        scores = torch.einsum("qgrd,kgd->grqk", grouped, seen.float()) * call.scale
        scores.masked_fill_(_hidden(i, len(rows), len(seen), is_decode, call), -torch.inf)
        weights = scores.softmax(-1).to(v.dtype).float()
        outputs[i].copy_(torch.einsum("grqk,kgd->qgrd", weights, mixed.float()).flatten(1, 2))
        sums[i].copy_(scores.logsumexp(-1).flatten(0, 1).t()[..., None])
    return output, lse if call.softmax_lse_flag else lse.new_zeros(0)


def _flops(call: Any) -> float:
    """Both products, over the cached keys that a causal mask leaves."""
    q, k, v = _operands(call.query, call.key, call.value, call)
    queries = _spans(q, None if _is_decode(q) else call.actual_seq_lengths)
    if call.block_table is None:
        keys = [span.stop - span.start for span in _spans(k, call.actual_seq_lengths_kv)]
    else:
        keys = (call.actual_seq_lengths_kv * len(queries))[: len(queries)]
    is_causal = call.sparse_mode >= 2 and not _is_decode(q)
    rows = (span.stop - span.start for span in queries)
    pairs = sum(n * (seen - is_causal * n / 2) for n, seen in zip(rows, keys, strict=True))
    return 2 * pairs * call.num_heads * (q.shape[-1] + v.shape[-1])


define(f"{_NAME}({_SCHEMA}) -> (Tensor, Tensor)", _forward, shapes=_allocate, flops=_flops)
