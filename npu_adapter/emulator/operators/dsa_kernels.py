"""The lightning indexer, sparse attention and the indexer's two losses.

The formulas are those of op-plugin's pages, and of its tests' references. Left out: paged keys,
sinks, blocks of several keys, and the gradient of the indexer's values.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor

from npu_adapter.emulator.operators.definition import Gradient, define
from npu_adapter.emulator.operators.dsa_limits import (
    ALL,
    ATTENTION,
    DENSE,
    GRAD,
    INDEXER,
    LSE,
    SPARSE,
    check,
    named,
    pairs,
    sequences,
)

_SCORES = 2**24


def _blocks(call: Any) -> Iterator[tuple[slice, slice, Tensor]]:
    """Rows, their sequence's keys, and how often each row takes each key. None on shapes."""
    if not call.query.is_cpu:
        return
    for (first, queries), (start, keys) in sequences(call):
        call.need(min(queries, keys) >= 0, "cumulative lengths may not fall")
        step = max(1, _SCORES // (call.query.shape[-2] * max(keys, 1)))
        for row in range(0, queries, step):
            places = torch.arange(row, min(row + step, queries), device="cpu")[:, None]
            rows = slice(first + row, first + row + len(places))
            last = places + keys - queries if call.sparse_mode == 3 else places * 0 + keys
            taken = (torch.arange(keys, device="cpu") <= last).float()
            if hasattr(call, "sparse_indices"):
                indices = _flat(call, call.sparse_indices)[rows, 0].long()
                valid = indices >= 0
                call.need((valid[:, :-1] >= valid[:, 1:]).all(), "valid indices must come first")
                call.need(indices.max() < keys, "an index is beyond its sequence")
                if hasattr(call, "softmax_max"):
                    _check_every_place_is_filled(call, indices, taken)
                taken *= torch.zeros_like(taken).scatter_add_(1, indices * valid, valid.float())
            yield rows, slice(start, start + keys), taken


def _check_every_place_is_filled(call: Any, indices: Tensor, visible: Tensor) -> None:
    """The kernels for training count a row's keys from its position, and neither look for -1 nor
    mask: `GetActualSelCount` in the backward's source, and `s2RealSize` in the loss's."""
    seen = visible.sum(1, keepdim=True)
    is_read = torch.arange(indices.shape[1], device="cpu") < seen
    is_visible = (indices >= 0) & (indices < seen)
    call.need(is_visible[is_read].all(), "a row needs min(top-k, visible keys) visible keys first")


def _flat(call: Any, tensor: Tensor) -> Tensor:
    return tensor if call.layout == "TND" else tensor.flatten(0, 1)


def _index_scores(call: Any, rows: slice, keys: slice, taken: Tensor) -> tuple[Tensor, Tensor]:
    """Each head's products, and their weighted sum."""
    key = _flat(call, call.key_index)[keys, 0].float()
    products = (_flat(call, call.query_index)[rows].float() @ key.T).relu()
    scores = (products * _flat(call, call.weights)[rows, :, None].float()).sum(1)
    return products, scores.masked_fill(taken == 0, -torch.inf)


def _joined(call: Any, name: str, part: slice) -> Tensor:
    halves = (_flat(call, getattr(call, each))[part].float() for each in (name, f"{name}_rope"))
    return torch.cat(list(halves), -1)


def _scores(call: Any, rows: slice, keys: slice, taken: Tensor) -> Tensor:
    query, key = _joined(call, "query", rows), _joined(call, "key", keys)
    scores = query @ key[:, 0].T if key.shape[1] == 1 else torch.einsum("rnd,knd->rnk", query, key)
    return (scores * call.scale_value).masked_fill(taken[:, None] == 0, -torch.inf)


def _probabilities(call: Any, rows: slice, keys: slice, taken: Tensor) -> Tensor:
    highest, total = (
        x.transpose(-3, -2).reshape(-1, call.query.shape[-2], 1)[rows]
        for x in (call.softmax_max, call.softmax_sum)
    )
    return (_scores(call, rows, keys, taken) - highest).exp() / total * taken[:, None]


def _select(call: Any) -> tuple[Tensor, Tensor]:
    shape = (*call.query.shape[:-2], 1, call.sparse_count)
    indices = call.query.new_full(shape, -1, dtype=torch.int32)
    values = call.query.new_full(shape, -torch.inf)
    for rows, keys, taken in _blocks(call):
        scores = _index_scores(call, rows, keys, taken)[1]
        # Even a score of -inf comes before a hidden key.
        best = scores.sort(stable=True, dim=1, descending=True).indices[:, : call.sparse_count]
        place = rows, 0, slice(best.shape[1])
        _flat(call, indices)[place] = best.masked_fill(taken.gather(1, best) == 0, -1).int()
        _flat(call, values)[place] = scores.gather(1, best).to(values.dtype)
    return indices, values if call.return_value else values.new_empty(0)


def _attend(call: Any) -> tuple[Tensor, ...]:
    output, heads = torch.zeros_like(call.query), call.query.shape[-2]
    shape = (*call.query.shape[:-3], 1, *call.query.shape[-3:-1])
    highest, total = (output.new_zeros(shape, dtype=torch.float32) for _ in range(2))
    for rows, keys, taken in _blocks(call):
        scores = _scores(call, rows, keys, taken)
        highest.view(-1, heads)[rows] = largest = scores.amax(-1)
        powers = (scores - largest[..., None]).exp() * taken[:, None]
        total.view(-1, heads)[rows] = sums = powers.sum(-1)
        mixed = powers.to(output.dtype).float() @ _flat(call, call.value)[keys, 0].float()
        _flat(call, output)[rows] = (mixed / sums[..., None]).to(output.dtype)
    return output, *(x if call.return_softmax_lse else x.new_empty(0) for x in (highest, total))


def _attend_backward(call: Any) -> tuple[Tensor, ...]:
    dtype, like = call.query.dtype, (call.query, call.key, call.value)
    for_query, for_key, for_value = (
        x.new_zeros((*x.shape[:-1], width), dtype=torch.float32)
        for x, width in zip(like, (576, 576, 512), strict=True)
    )
    for rows, keys, taken in _blocks(call):
        grad, output = (_flat(call, x)[rows].float() for x in (call.d_out, call.out))
        weights = _probabilities(call, rows, keys, taken)
        slopes = grad @ _flat(call, call.value)[keys, 0].float().T
        slopes = (weights * (slopes - (grad * output).sum(-1, keepdim=True))).to(dtype).float()
        slopes, weights = slopes * call.scale_value, weights.to(dtype).float()
        _flat(call, for_query)[rows] = slopes @ _joined(call, "key", keys)[:, 0]
        query = _joined(call, "query", rows)
        _flat(call, for_key)[keys, 0] += slopes.flatten(0, 1).T @ query.flatten(0, 1)
        _flat(call, for_value)[keys, 0] += weights.flatten(0, 1).T @ grad.flatten(0, 1)
    (query, query_rope), (key, key_rope) = (x.split(512, -1) for x in (for_query, for_key))
    return tuple(x.to(dtype).contiguous() for x in (query, key, for_value, query_rope, key_rope))


def _index_lse(call: Any) -> tuple[Tensor, Tensor]:
    shape = (*call.query.shape[:-3], 1, call.query.shape[-3])
    highest, total = (call.query.new_zeros(shape, dtype=torch.float32) for _ in range(2))
    for rows, keys, taken in _blocks(call):
        scores = _index_scores(call, rows, keys, taken)[1]
        highest.view(-1)[rows] = largest = scores.amax(1)
        total.view(-1)[rows] = (scores - largest[:, None]).exp().sum(1)
    return highest, total


def _loss(call: Any) -> tuple[Tensor, ...]:
    inputs = call.query_index, call.key_index, call.weights
    grads = [torch.zeros_like(x, dtype=torch.float32) for x in inputs]
    (query, key, weights), loss = (_flat(call, x) for x in inputs), grads[0].new_zeros(1)
    for rows, keys, taken in _blocks(call):
        target = _probabilities(call, rows, keys, taken).mean(1)
        products, scores = _index_scores(call, rows, keys, taken)
        if hasattr(call, "softmax_max_index"):
            highest, total = call.softmax_max_index, call.softmax_sum_index
            own = (scores - highest.view(-1, 1)[rows]).exp() / total.view(-1, 1)[rows]
        else:
            own = scores.softmax(1)
        target_floor, own_floor = target.clamp_min(1e-8), own.clamp_min(1e-8)
        loss += (target * (target_floor.log() - own_floor.log())).sum()
        grad = (own - target)[:, None]
        slopes = (grad * weights[rows, :, None].float() * (products > 0)).to(key.dtype).float()
        for_query, for_key, for_weights = (_flat(call, x) for x in grads)
        for_query[rows] = slopes @ key[keys, 0].float()
        for_key[keys, 0] += slopes.flatten(0, 1).T @ query[rows].flatten(0, 1).float()
        for_weights[rows] = (grad * products).sum(-1)
    return *(grad.to(x.dtype) for grad, x in zip(grads, inputs, strict=True)), loss


def _formula(saved: Any, grad: Tensor) -> dict[str, Tensor]:
    grads = torch.ops.npu.npu_sparse_flash_attention_grad(
        *(saved.query, saved.key, saved.value, saved.sparse_indices, grad.contiguous()),
        *(saved.result0, saved.result1, saved.result2, saved.scale_value, saved.sparse_block_size),
        *(saved.query_rope, saved.key_rope, saved.actual_seq_lengths_query),
        *(saved.actual_seq_lengths_kv, saved.layout_query, saved.sparse_mode),
    )
    return dict(zip(("query", "key", "value", "query_rope", "key_rope"), grads, strict=True))


def _define(
    name: str,
    signature: str,
    run: Callable[[Any], Any],
    products: tuple[int, int],
    gradient: Gradient | None = None,
) -> None:
    """`products` are the channels that each pair costs a head of attention, and of the indexer."""

    def kernel(*args: Any, **kwargs: Any) -> Any:
        call = named(name, dict(zip(names, args, strict=False)) | kwargs)
        check(name, call)
        return run(call)

    def flops(given: Any) -> float:
        call = named(name, vars(given))
        heads = call.query.shape[-2], getattr(call, "query_index", call.query).shape[-2]
        return 2 * pairs(call) * (heads[0] * products[0] + heads[1] * products[1])

    define(name + signature, kernel, gradient=gradient, flops=flops)
    names = [argument.name for argument in getattr(torch.ops.npu, name).default._schema.arguments]


_BAND = f"int sparse_mode=3, int pre_tokens={ALL}, int next_tokens={ALL}"
_OPTIONAL_BAND = _BAND.replace("int ", "int? ")
_ROPES = "Tensor? query_rope=None, Tensor? key_rope=None"
_ON_HOST = (
    "SymInt[]? actual_seq_qlen=None, SymInt[]? actual_seq_klen=None, "
    f'str? layout="BSND", {_OPTIONAL_BAND}'
)
_OF_LOSS = "Tensor query, Tensor key, Tensor query_index, Tensor key_index, Tensor weights"
_OF_ATTENTION = "Tensor query, Tensor key, Tensor? value, Tensor sparse_indices"
_SOFTMAX = "Tensor softmax_max, Tensor softmax_sum"
_SAVES = (
    "query key value sparse_indices result0 result1 result2 query_rope key_rope "
    "actual_seq_lengths_query actual_seq_lengths_kv"
)

_define(
    INDEXER,
    "(Tensor query, Tensor key, Tensor weights, *, Tensor? actual_seq_lengths_query=None, "
    'Tensor? actual_seq_lengths_key=None, Tensor? block_table=None, str layout_query="BSND", '
    f'str layout_key="BSND", int sparse_count=2048, {_BAND}, bool return_value=False) '
    "-> (Tensor, Tensor)",
    _select,
    (0, 128),
)
_define(
    ATTENTION,
    f"({_OF_ATTENTION}, float scale_value, *, Tensor? block_table=None, "
    f"Tensor? actual_seq_lengths_query=None, Tensor? actual_seq_lengths_kv=None, {_ROPES}, "
    f'int sparse_block_size=1, str layout_query="BSND", str layout_kv="BSND", {_BAND}, '
    "int attention_mode=0, bool return_softmax_lse=False, Tensor? sinks=None) "
    "-> (Tensor, Tensor, Tensor)",
    _attend,
    (576 + 512, 0),
    Gradient(_formula, saves=_SAVES.split()),
)
_define(
    GRAD,
    f"({_OF_ATTENTION}, Tensor d_out, Tensor out, {_SOFTMAX}, float scale_value, "
    f"int sparse_block_size, {_ROPES}, Tensor? actual_seq_qlen=None, "
    f'Tensor? actual_seq_kvlen=None, str? layout="BSND", {_OPTIONAL_BAND}, int? attention_mode=0) '
    "-> (Tensor, Tensor, Tensor, Tensor, Tensor)",
    _attend_backward,
    (3 * 576 + 2 * 512, 0),
)
_define(
    SPARSE,
    f"({_OF_LOSS}, Tensor sparse_indices, {_SOFTMAX}, float scale_value, *, {_ROPES}, {_ON_HOST}, "
    "Tensor? sinks=None) -> (Tensor, Tensor, Tensor, Tensor)",
    _loss,
    (576, 3 * 128),
)
_define(
    DENSE,
    f"({_OF_LOSS}, {_SOFTMAX}, Tensor softmax_max_index, Tensor softmax_sum_index, "
    f"float scale_value, *, {_ROPES}, {_ON_HOST}) -> (Tensor, Tensor, Tensor, Tensor)",
    _loss,
    (192, 3 * 128),
)
_define(
    LSE,
    f"(Tensor query_index, Tensor key_index, Tensor weights, *, {_ON_HOST}) -> (Tensor, Tensor)",
    _index_lse,
    (0, 128),
)
