"""The arithmetic and the limits of the fused attention operators, on host tensors.

Like the card, it works on a few rows at a time and never holds all scores. Where the card is
documented to give wrong numbers without an error, this raises or gives NaN.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor

from npu_adapter.emulator.chips import A5
from npu_adapter.emulator.operators.definition import FLOATS, require
from npu_adapter.emulator.operators.dropout_mask import bits_at, is_kept
from npu_adapter.emulator.operators.pages import BEFORE_A5, Page, plugin_page, transformer_page

_NAME, _FOLDER = "npu_fusion_attention", "attention/flash_attention_score"
_require = plugin_page(_NAME).require
_PACKED = transformer_page(_NAME, "107749e", _FOLDER, "FlashAttentionVarLenScore")
_ON_A5 = transformer_page(_NAME, "06331e7", _FOLDER, "FlashAttentionScoreV4")
_PACKED_SINK_GRAD = transformer_page(
    f"{_NAME}_grad", "107749e", f"{_FOLDER}_grad", "FlashAttentionUnpaddingScoreGradV5"
)
# The page allows a band of one diagonal, which the tiling refuses.
_PACKED_GRAD = Page(
    f"{_NAME}_grad",
    "hicann/ops-transformer",
    "c29bc10",
    f"{_FOLDER}_grad/op_host/flash_attention_score_grad_tiling_s1s2_bn2gs1s2.cpp",
)

_SCORES_AT_ONCE = 2**20
_COMPRESSED = (2048, 2048)


@dataclass
class Tile:
    """Some queries of one sequence, against the keys that any of them may see."""

    rows: slice
    columns: slice
    scores: Tensor
    keep: Tensor | float


class Problem:
    """One call. All layouts are viewed as ``[B, N, S, D]``; TND has B = 1.

    Making one checks the limits. Without `has_values` it reads no tensor.
    """

    def __init__(self, call: Any, scale: float, has_values: bool = True) -> None:
        self.call, self.scale, self.has_values = call, scale, has_values
        self.layout = call.input_layout.upper()
        self.heads = call.head_num
        self._check_operands()
        self.q = self.view(call.query, self.heads)
        self.key_heads = self._key_heads()
        self.k, self.v = (self.view(t, self.key_heads) for t in (call.key, call.value))
        self._check_sizes()
        self._check_extras()
        # In a trace, the _v3 form's lengths are tensors without values.
        if not isinstance(call.actual_seq_qlen, Tensor):
            self.spans = self._spans()
            self._check_mask()

    def view(self, tensor: Tensor, heads: int) -> Tensor:
        if self.layout in ("SBH", "BSH"):
            _require(tensor.shape[2] % heads == 0, f"H = {tensor.shape[2]} is not {heads} heads")
            tensor = tensor.unflatten(2, (heads, -1))
        if self.layout == "TND":
            tensor = tensor.unsqueeze(0)
        if self.layout == "SBH":
            return tensor.permute(1, 2, 0, 3)
        return tensor if self.layout == "BNSD" else tensor.transpose(1, 2)

    @property
    def output_shape(self) -> tuple[int, ...]:
        last = self.v.shape[3] * (self.heads if self.layout in ("SBH", "BSH") else 1)
        return (*self.call.query.shape[:-1], last)

    def store_statistic(self, values: Tensor) -> Tensor:
        """``[B, N, S, 1]`` as the card lays it out."""
        values = values.expand(-1, -1, -1, 8)
        if self.layout != "TND":
            return values.contiguous()
        if self.call.softmax_layout == "TND":
            return values[0].transpose(0, 1).contiguous()
        blocks = [values[0, :, rows].flatten() for rows, _ in self.spans]
        return torch.cat(blocks).view(-1, self.heads, 8)

    def load_statistic(self, stored: Tensor) -> Tensor:
        heads = self.heads
        if self.layout == "TND" and self.call.softmax_layout == "TND":
            stored = stored.transpose(0, 1)[None]
        elif self.layout == "TND":
            blocks = [stored[r].reshape(heads, r.stop - r.start, 8) for r, _ in self.spans]
            stored = torch.cat(blocks, 1)[None]
        return stored.amax(-1, keepdim=True)

    @property
    def numels(self) -> int:
        pairs = sum((r.stop - r.start) * (c.stop - c.start) for r, c in self.spans)
        return len(self.q) * self.heads * pairs

    def tiles(self, q: Tensor, k: Tensor, seed: int, offset: int) -> Iterator[Tile]:
        call = self.call
        before = 0  # The scores of earlier sequences, each [B, N, queries, keys] in a mask.
        for rows, columns in self.spans:
            queries, keys = rows.stop - rows.start, columns.stop - columns.start
            low, high = self._diagonals(queries, keys)
            step = max(16, _SCORES_AT_ONCE // (len(q) * self.heads * max(keys, 1)))
            for first in range(0, queries, step):
                last = min(first + step, queries)
                left, right = max(0, first + low), max(0, min(keys, last + high))
                if left >= right:
                    left, right = 0, keys
                own_rows = slice(rows.start + first, rows.start + last)
                own_columns = slice(columns.start + left, columns.start + right)
                scores = q[:, :, own_rows] @ k[:, :, own_columns].mT
                if call.pse is not None:
                    scores += call.pse[:, :, first:last, left:right]
                scores *= self.scale
                if call.atten_mask is not None and call.sparse_mode < 2:
                    hidden = call.atten_mask[..., first:last, left:right].bool()
                    scores.masked_fill_(hidden, -torch.inf)
                elif call.atten_mask is not None:
                    distance = torch.arange(left, right) - torch.arange(first, last)[:, None]
                    scores += torch.where((distance < low) | (distance > high), -torch.inf, 0.0)
                keep: Tensor | float = 1.0
                if call.keep_prob < 1:
                    heads = torch.arange(len(q) * self.heads).view(len(q), -1, 1, 1)
                    row = heads * queries + torch.arange(first, last)[:, None]
                    positions = before + row * keys + torch.arange(left, right)
                    keep = self._kept(positions, seed, offset) / call.keep_prob
                yield Tile(own_rows, own_columns, scores, keep)
            before += len(q) * self.heads * queries * keys

    def _kept(self, positions: Tensor, seed: int, offset: int) -> Tensor:
        if (mask := getattr(self.call, "dropout_mask", None)) is not None:
            return bits_at(mask, positions)
        return is_kept(positions, 1 - self.call.keep_prob, seed, offset)

    def widened(self) -> tuple[Tensor, Tensor, Tensor]:
        repeats = self.heads // self.key_heads
        k, v = (t.float().repeat_interleave(repeats, 1) for t in (self.k, self.v))
        return self.q.float().contiguous(), k, v

    def _diagonals(self, queries: int, keys: int) -> tuple[int, int]:
        """The range of key index minus query index that the sparse mode lets through."""
        call, shift = self.call, keys - queries
        if call.atten_mask is None or call.sparse_mode == 1:
            return -queries, keys
        return {
            0: (-call.pre_tockens, call.next_tockens),
            2: (-queries, 0),
            3: (-queries, shift),
            4: (shift - call.pre_tockens, shift + call.next_tockens),
        }[call.sparse_mode]

    def _check_operands(self) -> None:
        call = self.call
        dims = {"SBH": 3, "BSH": 3, "TND": 3, "BSND": 4, "BNSD": 4}.get(self.layout)
        _require(dims, f"input_layout must be BSH, SBH, BSND, BNSD or TND, not {self.layout}")
        operands = (call.query, call.key, call.value)
        _require(all(t.dim() == dims for t in operands), f"{self.layout} has {dims} dimensions")
        _require(call.query.dtype in FLOATS, f"attention does not support {call.query.dtype}")
        _require(len({t.dtype for t in operands}) == 1, "query, key and value differ in dtype")
        _require(all(t.numel() for t in operands), "attention does not support empty tensors")
        _require(1 <= self.heads <= 256, f"head_num must be 1 to 256, not {self.heads}")

    def _key_heads(self) -> int:
        if self.layout not in ("SBH", "BSH"):
            return self.view(self.call.key, 0).shape[1]
        return max(1, self.call.key.shape[2] // self.q.shape[3])

    def _check_sizes(self) -> None:
        q, k, v = self.q, self.k, self.v
        _require(q.shape[1] == self.heads, "head_num is not the query's number of heads")
        _require(self.heads % self.key_heads == 0, "head_num is no multiple of the key's heads")
        _require(len(q) == len(k) and k.shape[:3] == v.shape[:3], "key and value do not fit")
        _require(
            v.shape[3] <= k.shape[3] == q.shape[3] <= 768, "head sizes need Dv <= Dk = Dq <= 768"
        )
        _require(max(q.shape[2], k.shape[2]) <= 2**20, "sequences are limited to 1M tokens")
        _require(len(q) <= 2**21, "the batch is limited to 2M samples")

    def _spans(self) -> list[tuple[slice, slice]]:
        lists = [list(x or ()) for x in (self.call.actual_seq_qlen, self.call.actual_seq_kvlen)]
        totals = [self.q.shape[2], self.k.shape[2]]
        if self.layout != "TND":
            _require(not any(lists), "sequence lengths select the TND kernel, whatever the layout")
            return [(slice(0, totals[0]), slice(0, totals[1]))]
        _require(0 < len(lists[0]) == len(lists[1]), "TND needs two equally long lists of lengths")
        _require(len(lists[0]) <= 1024, "TND takes at most 1024 sequences")
        while len(lists[0]) > 1 and lists[0][-1] == lists[1][-1] == 0:
            lists = [ends[:-1] for ends in lists]
        for ends, total in zip(lists, totals, strict=True):
            _require(
                ends == sorted(ends) and ends[0] >= 0 and ends[-1] == total,
                f"actual_seq lengths must be cumulative and end at T = {total}, not {ends}",
            )
        rows, columns = ([slice(*pair) for pair in pairwise([0, *ends])] for ends in lists)
        spans = list(zip(rows, columns, strict=True))
        _require(
            all(c.stop > c.start or r.stop == r.start for r, c in spans),
            "TND does not allow a query without keys",
        )
        return spans

    def _check_mask(self) -> None:
        call, mask = self.call, self.call.atten_mask
        _require(0 <= call.sparse_mode <= 8, f"sparse_mode {call.sparse_mode} does not exist")
        if mask is None:
            return
        require(call.sparse_mode <= 4, "the emulator lacks the sparse modes 5 to 8")
        _require(mask.dtype in (torch.bool, torch.uint8), f"atten_mask cannot be {mask.dtype}")
        _PACKED.require(
            call.sparse_mode not in (0, 4) or call.pre_tockens + call.next_tockens >= 0,
            "the band of pre_tockens and next_tockens is empty",
        )
        if call.sparse_mode >= 2:
            fits = mask.shape == _COMPRESSED
            if fits and self.has_values:
                corner = torch.ones(64, 64, dtype=torch.bool).triu(1)
                fits = torch.equal(mask[-64:, -64:].bool(), corner)
            _require(fits, f"sparse_mode {call.sparse_mode} takes the compressed 2048 x 2048 mask")
            _PACKED.require(
                (self.layout, call.sparse_mode) != ("TND", 3)
                or all(r.stop - r.start <= c.stop - c.start for r, c in self.spans),
                "TND allows no fully masked row, so no more queries than keys",
            )
            return
        size = tuple(max(span[i].stop - span[i].start for span in self.spans) for i in (0, 1))
        batch = len(self.q)
        leading = [()] if self.layout == "TND" else [(), (1, 1), (batch, 1), (batch, self.heads)]
        shapes = [(*first, *size) for first in leading]
        _require(mask.shape in shapes, f"atten_mask is {list(mask.shape)}, not one of {shapes}")
        if call.sparse_mode == 0 and self.has_values:
            seen = ~mask.bool()
            beyond = seen.triu(min(call.next_tockens, size[1]) + 1)
            beyond |= seen.tril(-min(call.pre_tockens, size[0]) - 1)
            _require(not beyond.any(), "pre_tockens and next_tockens contradict atten_mask")

    def _check_extras(self) -> None:
        call = self.call
        _require(0 < call.keep_prob <= 1, f"keep_prob must be in (0, 1], not {call.keep_prob}")
        _require(call.padding_mask is None, "padding_mask is not supported")
        _require(call.softmax_layout in ("", self.layout == "TND" and "TND"), "bad softmax_layout")
        if call.sink is not None:
            fits = call.sink.shape == (self.heads,) and call.sink.dtype == torch.float32
            _require(fits, "sink must be float32 [head_num]")
            _ON_A5.require(self.q.dtype != torch.float32, "a sink needs half precision", on=[A5])
        if call.pse is not None:
            require(self.layout != "TND", "the emulator lacks pse for TND")
            _require(call.pse.dtype == self.q.dtype, "pse must have the query's dtype")
            shapes = [(b, *self.q.shape[1:3], self.k.shape[2]) for b in (1, len(self.q))]
            _require(call.pse.shape in shapes, f"pse must be one of {shapes}")

    def check_backward(self) -> None:
        call, is_packed = self.call, self.layout == "TND"
        is_band = is_packed and call.atten_mask is not None and call.sparse_mode in (0, 4)
        _PACKED_GRAD.require(
            not is_band or call.pre_tockens + call.next_tockens > 0,
            "TND has no backward for a band whose pre_tockens and next_tockens sum to 0",
        )
        _PACKED_SINK_GRAD.require(
            not is_packed or call.sink is None or self.v.shape[3] == self.q.shape[3],
            "TND with a sink needs one head size",
            on=BEFORE_A5,
        )
        for name in ("dy", "attention_in"):
            given = getattr(call, name)
            _require(
                given is not None
                and (given.shape, given.dtype) == (self.output_shape, self.q.dtype),
                f"{name} must be like the forward's output",
            )
        batch, heads, rows, _ = self.q.shape
        shape = (rows, heads, 8) if is_packed else (batch, heads, rows, 8)
        for stored in (call.softmax_max, call.softmax_sum):
            _require(
                stored is not None and (stored.shape, stored.dtype) == (shape, torch.float32),
                f"softmax_max and softmax_sum must be float32 {list(shape)}",
            )


def forward(problem: Problem, seed: int, offset: int) -> tuple[Tensor, Tensor, Tensor]:
    call = problem.call
    q, k, v = problem.widened()
    result = problem.q.new_zeros(problem.output_shape)
    output = problem.view(result, problem.heads)
    highest, total = q.new_zeros(2, *q.shape[:3], 1)
    for tile in problem.tiles(q, k, seed, offset):
        peak = tile.scores.amax(-1, keepdim=True)
        empty = peak == -torch.inf
        _require(problem.layout != "TND" or not empty.any(), "TND allows no fully masked row")
        if call.inner_precise == 2:
            peak.masked_fill_(empty, torch.finfo(torch.float32).min)
        if call.sink is not None:
            peak = peak.maximum(call.sink[:, None, None])
        powers = tile.scores.sub_(peak).exp_()
        row_sum = powers.sum(-1, keepdim=True)
        if call.sink is not None:
            row_sum += (call.sink[:, None, None] - peak).exp()
        row_sum.masked_fill_(row_sum == 0, 1)
        if call.keep_prob < 1:
            powers *= tile.keep
        output[:, :, tile.rows] = powers @ v[:, :, tile.columns] / row_sum
        highest[:, :, tile.rows], total[:, :, tile.rows] = peak, row_sum
    return result, problem.store_statistic(highest), problem.store_statistic(total)


def backward(problem: Problem, seed: int, offset: int) -> tuple[Tensor, ...]:
    call = problem.call
    problem.check_backward()
    q, k, v = problem.widened()
    dy, output = (problem.view(t, problem.heads).float() for t in (call.dy, call.attention_in))
    highest, total = map(problem.load_statistic, (call.softmax_max, call.softmax_sum))
    delta = (dy * output).sum(-1, keepdim=True)
    dq, dk, dv = map(torch.zeros_like, (q, k, v))
    dpse = q.new_zeros(0 if call.pse is None else call.pse.shape)
    for tile in problem.tiles(q, k, seed, offset):
        rows, columns = (slice(None), slice(None), tile.rows), (slice(None),) * 2 + (tile.columns,)
        p = tile.scores.sub_(highest[rows]).exp_().div_(total[rows])
        dv[columns] += (p * tile.keep).mT @ dy[rows]
        ds = (dy[rows] @ v[columns].mT).mul_(tile.keep).sub_(delta[rows]).mul_(p)
        dq[rows] = ds @ k[columns] * problem.scale
        dk[columns] += ds.mT @ q[rows] * problem.scale
        if call.pse is not None:
            dpse[(*rows, tile.columns)] = ds.sum_to_size(len(dpse), *ds.shape[1:]) * problem.scale
    dsink = q.new_zeros(0)
    if call.sink is not None:
        dsink = -((call.sink[:, None, None] - highest).exp() / total * delta).sum((0, 2, 3))
    results = []
    for grad, operand, heads in (
        (dq, call.query, problem.heads),
        (dk, call.key, problem.key_heads),
        (dv, call.value, problem.key_heads),
    ):
        results.append(operand.new_empty(operand.shape))
        problem.view(results[-1], heads).copy_(grad.unflatten(1, (heads, -1)).sum(2))
    return (*results, dpse.to(call.query.dtype), dsink)
