"""The arguments, limits and arithmetic of sparse attention's operators."""

from __future__ import annotations

from itertools import pairwise
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor

from npu_adapter.emulator.chips import A5, current_chip
from npu_adapter.emulator.native import runtime
from npu_adapter.emulator.operators.definition import require
from npu_adapter.emulator.operators.pages import BEFORE_A5, Page, plugin_page, transformer_page

INDEXER, ATTENTION = "npu_lightning_indexer", "npu_sparse_flash_attention"
SPARSE, DENSE = (f"npu_{kind}_lightning_indexer_grad_kl_loss" for kind in ("sparse", "dense"))
LSE, GRAD = "npu_dense_lightning_indexer_softmax_lse", f"{ATTENTION}_grad"
_PAGES = {name: plugin_page(name) for name in (INDEXER, ATTENTION, DENSE, LSE)} | {
    GRAD: Page(
        GRAD,
        "hicann/ops-transformer",
        "107749e",
        "attention/sparse_flash_attention_grad/README.md",
    ),
    SPARSE: transformer_page(
        SPARSE,
        "107749e",
        "attention/sparse_lightning_indexer_grad_kl_loss",
        "SparseLightningIndexerGradKLLoss",
    ),
}
COUNTS = range(1024, 8193, 1024)
_POWERS = (1, 2, 4, 8, 16, 32, 64, 128)
ALL = 2**63 - 1
# The operators spell the same arguments in several ways.
_NAMES = {
    "layout_query": "layout",
    "actual_seq_lengths_query": "query_ends",
    "actual_seq_qlen": "query_ends",
    "actual_seq_lengths_key": "key_ends",
    "actual_seq_lengths_kv": "key_ends",
    "actual_seq_kvlen": "key_ends",
    "actual_seq_klen": "key_ends",
}


def named(name: str, given: dict[str, Any]) -> Any:
    call = SimpleNamespace(**{_NAMES.get(key, key): value for key, value in given.items()})
    if name == INDEXER:
        call.query_index, call.key_index = call.query, call.key
    if name == LSE:
        call.query, call.key = call.query_index, call.key_index
    call.need = _PAGES[name].require
    return call


def _lengths(call: Any, ends: Any, tensor: Tensor) -> list[tuple[int, int]]:
    """Where each sequence starts among the flattened tokens, and its length."""
    ends = ends.tolist() if isinstance(ends, Tensor) else ends
    if call.layout == "TND":
        return [(start, stop - start) for start, stop in pairwise((0, *ends))]
    batch, size = tensor.shape[:2]
    return list(zip(range(0, batch * size, size), ends or [size] * batch, strict=True))


def sequences(call: Any) -> list[tuple[tuple[int, int], tuple[int, int]]]:
    sides = _lengths(call, call.query_ends, call.query), _lengths(call, call.key_ends, call.key)
    return list(zip(*sides, strict=True))


def check(name: str, call: Any) -> None:
    need, tensors = call.need, {k: v for k, v in vars(call).items() if isinstance(v, Tensor)}
    for lacking in ("block_table", "sinks"):
        require(lacking not in tensors, f"the emulator lacks {lacking}")
    require(getattr(call, "sparse_block_size", 1) == 1, "the emulator lacks sparse_block_size")
    need(call.layout in ("BSND", "TND"), "the layout must be BSND or TND")
    layouts = {getattr(call, each, call.layout) for each in ("layout_key", "layout_kv")}
    need(layouts == {call.layout}, "query and key must have one layout")
    need(call.query.dim() == call.key.dim() == len(call.layout), "a tensor has another layout")
    need(call.query.numel() and call.key.numel(), "a tensor is empty")
    need(all(x.is_contiguous() for x in tensors.values()), "tensors must be contiguous")
    need(call.sparse_mode in (0, 3), "sparse_mode must be 0 or 3")
    need(call.pre_tokens == call.next_tokens == ALL, "pre_tokens and next_tokens take no value")
    ends = call.query_ends, call.key_ends
    need(call.layout != "TND" or all(x is not None for x in ends), "TND needs the lengths")
    for argument, tensor in tensors.items():
        if argument.endswith(("_ends", "_indices")):
            need(tensor.dtype == torch.int32, "lengths and indices must be int32")
        elif argument.startswith("softmax"):
            need(tensor.dtype == torch.float32, "the softmax's statistics must be float32")
        elif argument != "weights" or tensor.dtype != torch.float32:
            is_half = tensor.dtype == call.query.dtype and tensor.itemsize == 2
            need(is_half, "the operands must all be float16 or all be bfloat16")
    if "key_index" in tensors:
        fits = call.query_index.shape[-1] == 128 and call.key_index.shape[-2:] == (1, 128)
        need(fits, "the indexer needs one key head, and a head size of 128")
        need(call.weights.shape == call.query_index.shape[:-1], "weights are one for each head")
    if name in (ATTENTION, GRAD, SPARSE, DENSE):
        _check_attention(name, call)
    if name == INDEXER:
        _check_indexer(call)
    elif name != ATTENTION:
        _check_training(name, call)


def _check_indexer(call: Any) -> None:
    need, heads, count = call.need, call.query.shape[-2], call.sparse_count
    need(1 <= count <= 2048 or count in COUNTS, "sparse_count is 1 to 2048, or n * 1024 to 8192")
    need(heads <= 64, "it takes at most 64 heads")
    need(heads in (8, 16, 24, 32, 64), "it takes 8, 16, 24, 32 or 64 heads", on=[A5])
    need(call.weights.dtype != torch.float32, "it takes no float32 weights", on=[A5])


def _check_attention(name: str, call: Any) -> None:
    need, heads, leading = call.need, call.query.shape[-2], call.query.shape[:-2]
    groups, width = (heads, 128) if name == DENSE else (1, 512)
    fits = call.query.shape[-1] == width and call.key.shape[-2:] == (groups, width)
    need(fits, f"it needs {groups} key heads of size {width}")
    for rope, tensor in ((call.query_rope, call.query), (call.key_rope, call.key)):
        need(rope is not None and rope.shape == (*tensor.shape[:-1], 64), "RoPE's size must be 64")
    if name != DENSE:
        need(call.sparse_indices.shape[:-1] == (*leading, 1), "each query needs a row of indices")
    if name != ATTENTION:
        shape = (*leading[:-1], groups, leading[-1], heads // groups)
        fits = call.softmax_max.shape == call.softmax_sum.shape == shape
        need(fits, f"the softmax's statistics must be {list(shape)}")
    if name in (ATTENTION, GRAD):
        need(call.value is not None and call.value.shape == call.key.shape, "value must be key")
        need(heads in _POWERS, "the heads must be a power of two up to 128", on=BEFORE_A5)
    if name == ATTENTION:
        need(call.attention_mode == 2, "attention_mode must be 2")
        need(heads <= 128, "it takes at most 128 heads")
    if name == GRAD:
        need(heads in (*_POWERS, 3, 6, 12, 24, 48), "the heads must be 2**n, or 3 * 2**n up to 48")


def _check_training(name: str, call: Any) -> None:
    need, ends = call.need, call.query_ends
    if name != GRAD:
        need(call.sparse_mode == 3, "sparse_mode must be 3")
        heads = call.query.shape[-2] if name != LSE else 32, call.query_index.shape[-2]
        is_extra = name == SPARSE and heads == (48, 24) and current_chip() is A5
        fits = heads[0] in (32, 64, 128) and heads[1] in (8, 16, 32, 64)
        need(fits or is_extra, "it takes 32, 64 or 128 heads, and 8, 16, 32 or 64 of the indexer")
    if name in (GRAD, SPARSE):
        need(call.sparse_indices.shape[-1] in COUNTS, "the top-k must be n * 1024, up to 8192")
    on = BEFORE_A5 if name == SPARSE else None
    need(len(call.query if ends is None else ends) <= 256, "it takes 256 sequences at most", on=on)
    most = (8192, 2**19) if name == SPARSE else (2**17, 2**17)
    for queries, keys in _sizes(call):
        need(queries <= most[0], f"a sequence may have {most[0]} queries", on=on)
        need(keys <= most[1], f"a sequence may have {most[1]} keys", on=on)
        need(queries <= keys or name == GRAD, "a sequence needs as many keys as queries")


def _sizes(call: Any) -> list[tuple[int, int]]:
    """Each sequence's queries and keys. Where the lengths have no values, their mean."""
    ends, planner = call.query_ends, runtime.planner()
    if isinstance(ends, Tensor) and not ends.is_cpu:
        if ends.device.type != "npu" or not planner or not planner.knows(ends):
            queries, keys = (x.shape[:-2].numel() // len(ends) for x in (call.query, call.key))
            return [(queries, keys)] * len(ends)
        known = {name: runtime.on_host(vars(call)[name]) for name in ("query_ends", "key_ends")}
        call = SimpleNamespace(**vars(call) | known)
    return [(queries[1], keys[1]) for queries, keys in sequences(call)]


def pairs(call: Any) -> float:
    """Of a query and a key that it takes."""
    count = call.sparse_indices.shape[-1] if hasattr(call, "sparse_indices") else ALL

    def triangle(size: int) -> float:
        beyond = max(size - count, 0)
        return (size * (size + 1) - beyond * (beyond + 1)) / 2

    if call.sparse_mode == 0:
        return sum(queries * min(keys, count) for queries, keys in _sizes(call))
    return sum(triangle(keys) - triangle(max(keys - queries, 0)) for queries, keys in _sizes(call))
