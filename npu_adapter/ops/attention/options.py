"""What an attention call asks for, and the checks that both of its routes share."""

from __future__ import annotations

from dataclasses import dataclass
from itertools import pairwise

import torch
from torch import Tensor

#: For each sample, or one for all, where its documents end. The last ends with the sample.
Documents = tuple[tuple[int, ...], ...]


@dataclass(frozen=True)
class Packing:
    """Sequences laid end to end, described on the host.

    Attributes:
        query_ends: Where each sequence ends, with its padding. Lengths 2 and 3 give ``(2, 5)``.
        key_ends: The same for keys and values.
        query_lengths: The real tokens at the start of each sequence, if some are padding.
        key_lengths: The same for keys and values.
    """

    query_ends: tuple[int, ...]
    key_ends: tuple[int, ...]
    query_lengths: tuple[int, ...] | None = None
    key_lengths: tuple[int, ...] | None = None

    def segments(self, queries: int, keys: int, causal: bool) -> list[tuple[int, int]]:
        """Cut that many tokens into runs that attend to each other: (queries, keys) for each.

        Padding becomes a run of its own, unless causality hides it from real tokens anyway.
        """
        query_runs = _runs(self.query_ends, self.query_lengths, queries)
        key_runs = _runs(self.key_ends, self.key_lengths, keys)
        if len(query_runs) != len(key_runs):
            raise ValueError(
                f"Packed input has {len(self.query_ends)} query sequences but "
                f"{len(self.key_ends)} key sequences. Give cu_seqlens of equal length."
            )
        if causal and query_runs == key_runs:
            pairs = [(sum(run), sum(run)) for run in query_runs]
        else:
            sides = zip(query_runs, key_runs, strict=True)
            pairs = [pair for q, k in sides for pair in zip(q, k, strict=True)]
        return [pair for pair in pairs if any(pair)]


def _runs(
    ends: tuple[int, ...], lengths: tuple[int, ...] | None, total: int
) -> list[tuple[int, int]]:
    """(real, padding) for each sequence, and then for the tokens after the last."""
    sizes = [end - start for start, end in pairwise((0, *ends))]
    real = sizes if lengths is None else lengths
    fits = len(real) == len(sizes) and all(0 <= r <= s for r, s in zip(real, sizes, strict=True))
    if not fits or sum(sizes) > total:
        raise ValueError(
            f"Packed sequences that end at {list(ends)}, of lengths {list(real)}, do not fit "
            f"{total} tokens. cu_seqlens must rise from 0 to at most the number of tokens."
        )
    return [(r, s - r) for r, s in zip(real, sizes, strict=True)] + [(0, total - sum(sizes))]


@dataclass(frozen=True)
class Options:
    """Everything about one attention call but its query, key and value.

    Attributes:
        scale: Multiplies the scores.
        causal: A query sees no later key. The last query is aligned with the last key.
        window: The keys seen (before, after) the aligned one. -1 is no limit.
        mask: Boolean, True where a key is hidden. Broadcasts to ``[b, n, sq, sk]``.
        packing: Set for ``[t, n, d]`` input.
        dropout: The share of probabilities dropped, drawn from the device's default generator.
        bias: Added to the scaled scores. Broadcasts to ``[b, n, sq, sk]``.
        sink: One more logit for each head, ``[n]``, that takes part in the softmax only.
        softcap: Scaled scores become ``softcap * tanh(scores / softcap)``.
        fused: False asks for plain torch.
        documents: A query sees only the keys of its own document. For ``[s, b, n, d]`` input.
        largest_logits: ``[n]`` in fp32, raised in place to each head's largest scaled score.
    """

    scale: float
    causal: bool = False
    window: tuple[int, int] | None = None
    mask: Tensor | None = None
    packing: Packing | None = None
    dropout: float = 0.0
    bias: Tensor | None = None
    sink: Tensor | None = None
    softcap: float | None = None
    fused: bool = True
    documents: Documents | None = None
    largest_logits: Tensor | None = None

    @property
    def band(self) -> tuple[int | None, int | None]:
        """Causality and the window in one: the keys seen before and after, None for all."""
        before, after = self.window or (-1, -1)
        return None if before < 0 else before, 0 if self.causal else None if after < 0 else after


def raise_largest_logits(largest: Tensor, scores: Tensor) -> None:
    """`scores` has the heads in its second dimension."""
    if scores.numel():
        by_head = scores.detach().amax([0, *range(2, scores.dim())])
        largest.copy_(torch.maximum(largest, by_head.to(largest.dtype)))


def outside_band(options: Options, queries: int, keys: int, device: torch.device) -> Tensor | None:
    """The band as a full ``[sq, sk]`` mask, or None where it hides nothing."""
    before, after = options.band
    if before is None and after is None:
        return None
    everything = torch.ones(queries, keys, dtype=torch.bool, device=device)
    aligned = keys - queries
    later = everything.triu(keys if after is None else aligned + after + 1)
    return later if before is None else later | everything.tril(aligned - before - 1)


def check(query: Tensor, key: Tensor, value: Tensor, options: Options) -> None:
    """Raise ValueError for a call that has no meaning."""
    dims, layout = (3, "[t, n, d]") if options.packing else (4, "[s, b, n, d]")
    if (
        not query.dim() == key.dim() == value.dim() == dims
        or key.shape[:-1] != value.shape[:-1]
        or query.shape[1:-2] != key.shape[1:-2]
        or query.shape[-1] != key.shape[-1]
        or not key.shape[-2]
        or query.shape[-2] % key.shape[-2]
    ):
        raise ValueError(
            f"Attention takes {layout} with the query heads a multiple of the key heads, but got "
            f"query {list(query.shape)}, key {list(key.shape)} and value {list(value.shape)}."
        )
    if not 0 <= options.dropout <= 1:
        raise ValueError(f"Attention dropout must lie between 0 and 1, not {options.dropout}.")
    if options.mask is not None:
        check_mask_dtype(options.mask)
    for name, tensor in (("mask", options.mask), ("bias", options.bias)):
        if tensor is not None:
            check_broadcast(name, tensor, query, key)


def check_mask_dtype(mask: Tensor) -> None:
    if mask.dtype != torch.bool:
        raise ValueError(
            f"The attention mask is {mask.dtype}. Pass a bool tensor that is True where a key is "
            "hidden."
        )


def check_broadcast(name: str, tensor: Tensor, query: Tensor, key: Tensor) -> None:
    if query.dim() == 3:
        raise ValueError(f"Packed sequences take no attention {name}. Pass None.")
    full = [query.shape[1], query.shape[2], query.shape[0], key.shape[0]]
    # Fewer dimensions would be ambiguous: [b, sk] and [b, sq, sk] broadcast the wrong way.
    fits = list(tensor.shape) == full[2:] or (
        tensor.dim() == 4
        and tensor.shape[-1] == full[-1]
        and all(size in (1, wanted) for size, wanted in zip(tensor.shape, full, strict=True))
    )
    if not fits:
        raise ValueError(
            f"The attention {name} has shape {list(tensor.shape)}. Pass [batch, heads, queries, "
            f"keys] = {full}, where any but the last may be 1, or [queries, keys]."
        )
    if tensor.device != query.device:
        raise ValueError(f"The attention {name} is on {tensor.device}. Move it to {query.device}.")
