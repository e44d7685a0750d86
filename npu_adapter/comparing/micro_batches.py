"""A micro-batch as a whole, and which of its tokens this rank holds."""

from __future__ import annotations

import itertools
import json
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from npu_adapter.comparing.documents import first_address
from npu_adapter.errors import AdapterError

_MASK_ELEMENTS = 2**24  # At a time.


class Axis(NamedTuple):
    rank: int
    size: int


class Layout(NamedTuple):
    tp: Axis
    pp: Axis
    cp: Axis
    ep: Axis
    dp: Axis

    @classmethod
    def of_this_rank(cls) -> Layout:
        from megatron.core import parallel_state

        if not parallel_state.model_parallel_is_initialized():
            raise AdapterError(
                "record reads the layout from Megatron's parallel_state. Call "
                "initialize_model_parallel before the first forward pass."
            )
        kinds = "tensor_model", "pipeline_model", "context", "expert_model", "data"
        getters = (
            [getattr(parallel_state, f"get_{kind}_parallel_{n}") for n in ("rank", "world_size")]
            for kind in kinds
        )
        return cls(*(Axis(rank(), size()) for rank, size in getters))


def on_host(tensor: Tensor) -> np.ndarray:
    """It may share the memory of a tensor that is there already."""
    tensor = tensor.detach().cpu()
    return (tensor.float() if tensor.is_floating_point() else tensor).numpy()


class MicroBatch:
    """Its tokens are numbered row by row, as before context parallelism cut them."""

    def __init__(self, number: int, layout: Layout, shares: list[dict[str, Any]]) -> None:
        """`shares` has the `share_of` each context-parallel rank's first stage."""
        self.number, self.layout = number, layout
        self.start = first_address(layout.dp.rank, number)
        own = [np.array(share["tokens"], np.int32) for share in shares]
        self.rows, self.length = len(own[0]), own[0].shape[1] * len(own)
        self.is_packed = bool(shares[0]["ends"])
        ends = sorted({0, *(end for end in shares[0]["ends"] if end < self.length), self.length})
        held = _zigzag(ends, len(own))
        self.columns = held[layout.cp.rank]
        tokens = np.zeros((self.rows, self.length), np.int32)
        tokens[:, np.concatenate(held)] = np.concatenate(own, axis=1)
        self.tokens = tokens.reshape(-1)
        self.documents = [
            slice(row * self.length + start, row * self.length + end)
            for row in range(self.rows)
            for start, end in itertools.pairwise(ends)
        ]
        self.watched = np.zeros(len(self.tokens), bool)
        self.replayed = np.zeros(len(self.tokens), bool)
        #: Each token's address in the record that is replayed.
        self.source = np.full(len(self.tokens), -1)

    def held(self, count: int) -> np.ndarray | None:
        """The numbers of the tokens of a tensor ``[count, rows]``, if a rank can hold so many."""
        tp, columns = self.layout.tp, self.columns
        if count * tp.size == len(columns):
            columns = columns[count * tp.rank :][:count]
        elif count == self.length:
            columns = np.arange(count)
        elif count != len(columns):
            return None
        return (columns[:, None] + self.length * np.arange(self.rows)).reshape(-1)

    def by_token(self, given: Any) -> tuple[np.ndarray, np.ndarray] | None:
        """The addresses and values of an argument ``[..., rows, tokens]``."""
        if (
            not isinstance(given, Tensor)
            or given.dim() < 2
            or given.shape[-2] not in (1, self.rows)
        ):
            return None
        if (numbers := self.held(given.shape[-1])) is None:
            return None
        values = on_host(given.expand(*given.shape[:-2], self.rows, -1)).T
        return self.start + numbers, values.reshape(len(numbers), -1).copy()

    def views(self, mask: Any, window: Any) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        """Whether each watched token sees itself, how many keys it sees, and how far back they lie.

        So a window or a pack on one side equals the mask that stands for it on the other.
        """
        shapes = [(count, self.length) for count in (1, len(self.columns), self.length)]
        if self.is_packed or not isinstance(mask, Tensor) or mask.shape[2:] not in shapes:
            mask = None
        for document in self.documents:
            row, start = divmod(document.start, self.length)
            keys = np.arange(start, start + document.stop - document.start)
            own = np.flatnonzero(np.isin(self.columns, keys) & self.watched[document.start])
            size = max(1, _MASK_ELEMENTS // len(keys))
            for lines in (own[i : i + size] for i in range(0, len(own), size)):
                back = self.columns[lines, None] - keys
                seen = back >= 0
                if mask is not None:
                    hidden = mask[row % len(mask), 0]
                    if len(hidden) == 1:
                        seen &= on_host(hidden) == 0
                    else:
                        chosen = self.columns[lines] if len(hidden) == self.length else lines
                        seen = on_host(hidden[torch.from_numpy(chosen).to(mask.device)]) == 0
                if window and window[0] >= 0:
                    seen &= back <= window[0]
                view = [(seen & (back == 0)).sum(1), seen.sum(1), (seen * back).sum(1)]
                yield self.start + row * self.length + self.columns[lines], np.stack(view, axis=1)


def share_of(given: dict[str, Any], number: int, layout: Layout, config: Any) -> dict[str, Any]:
    """What the other stages and context-parallel ranks must know of a first stage's arguments."""
    tokens, embedded = given.get("input_ids"), given.get("decoder_input")
    if isinstance(tokens, Tensor):
        rows = on_host(tokens).reshape(-1, tokens.shape[-1])
    elif isinstance(embedded, Tensor):  # Without tokens, only their order tells samples apart.
        length = len(embedded) * (layout.tp.size if config.sequence_parallel else 1)
        first = (number * layout.dp.size + layout.dp.rank) * embedded.shape[1]
        rows = np.repeat(-1 - first - np.arange(embedded.shape[1])[:, None], length, axis=1)
    else:
        raise AdapterError("record needs the model to be given input_ids or decoder_input.")
    pack, ends = given.get("packed_seq_params"), None
    if pack is not None:
        ends = getattr(pack, "cu_seqlens_q_padded", None)
        ends = pack.cu_seqlens_q if ends is None else ends
    return {"tokens": rows.tolist(), "ends": [] if ends is None else ends.reshape(-1).tolist()}


def exchange(store: Any, key: str, share: dict[str, Any] | None, layout: Layout) -> list[Any]:
    """Through the job's store, so that no collective is added to a pipeline's schedule."""
    if layout.cp.size == layout.pp.size == 1:
        return [share]
    key = f"{key}/{layout.dp.rank}"
    if share and layout.tp.rank == 0:
        store.set(f"{key}/{layout.cp.rank}", json.dumps(share))
    return [json.loads(store.get(f"{key}/{rank}")) for rank in range(layout.cp.size)]


def _zigzag(ends: list[int], ranks: int) -> list[np.ndarray]:
    """Rank r holds chunks r and 2*ranks-1-r of every document."""
    cut = [np.array_split(np.arange(*span), 2 * ranks) for span in itertools.pairwise(ends)]
    return [np.concatenate([c[i] for c in cut for i in (r, -1 - r)]) for r in range(ranks)]
