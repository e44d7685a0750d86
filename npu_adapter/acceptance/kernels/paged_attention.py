"""``npu_fused_infer_attention_score``."""

from __future__ import annotations

from itertools import product

import torch
from torch import Tensor

from npu_adapter.acceptance import plain
from npu_adapter.acceptance.comparison import close, margin, noise
from npu_adapter.acceptance.definition import check
from npu_adapter.ops.attention import Options
from npu_adapter.ops.paged_attention import Requests, paged_attention, unpaged_attention

_HEADS, _GROUPS = 8, 2
_HALF = (torch.bfloat16, torch.float16)
_FIX = "Generate with the legacy static engine then, without --flash-decode."


def _reference(query: Tensor, key: Tensor, value: Tensor, sink: Tensor | None = None) -> Tensor:
    """One request's last tokens over all of its keys."""
    query, key, value = (x.double()[:, None] for x in (query, key, value))
    return plain.attention(query, key, value, plain.band(len(query), len(key)), sink=sink)[:, 0]


def _step(dtype: torch.dtype, block: int, width: int, sink: Tensor | None) -> float:
    new, lengths = [1, 1, 1, 1, 20], [1, block, block + 1, 3 * block - 5, block + 7]
    table = torch.randperm(16)[:15].view(5, 3)
    # What no request has written is NaN, as fresh memory may be.
    caches = torch.full((2, 16, block, _GROUPS, width), torch.nan, dtype=dtype)
    query = noise(sum(new), _HEADS, width).to(dtype)
    wanted = []
    for blocks, rows, length in zip(table, query.split(new), lengths, strict=True):
        held = noise(2, length, _GROUPS, width).to(dtype)
        positions = torch.arange(length)
        caches[:, blocks[positions // block], positions % block] = held
        blocks[-(-length // block) :] = -1
        wanted.append(_reference(rows, held[0], held[1], sink))
    requests = Requests(new, lengths, table.int().to("npu"), block)
    options = Options(width**-0.5, sink=None if sink is None else sink.to("npu"))
    keys, values = caches.to("npu")
    got = paged_attention(query.to("npu"), keys, values, requests, options)
    return close(f"the result for blocks of {block}", got, torch.cat(wanted), dtype)


@check(
    "npu_fused_infer_attention_score decodes from scattered blocks, and ignores their unused rows",
    "paged_attention",
    fix=_FIX,
    name="paged_attention",
)
def scattered_blocks() -> str:
    shapes = [(256, 128, None), (16, 64, None), (128, 80, noise(_HEADS))]
    return margin(*(_step(dtype, *shape) for dtype, shape in product(_HALF, shapes)))


@check(
    "npu_fused_infer_attention_score decodes from the start of a static cache",
    "paged_attention",
    fix=_FIX,
)
def flash_decode() -> str:
    errors = []
    for dtype in _HALF:
        query, caches = noise(1, 3, _HEADS, 64).to(dtype), noise(2, 3, 100, _GROUPS, 64).to(dtype)
        wanted = [_reference(query[:, i], caches[0, i, :37], caches[1, i, :37]) for i in range(3)]
        caches[:, :, 37:] = torch.nan
        keys, values = caches.to("npu").transpose(1, 2)
        got = unpaged_attention(query.to("npu"), keys, values, 37, Options(64**-0.5))
        errors.append(close("the result", got, torch.stack(wanted, 1), dtype))
    return margin(*errors)
