"""Compares one step's tokens, labels and masks, and pairs the tokens of the two sides."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from npu_adapter.comparing import places
from npu_adapter.comparing.documents import Catalogue, Document, describe, documents_of, key_of
from npu_adapter.comparing.files import Step
from npu_adapter.comparing.findings import Finding, Tally

_SAME_DATA = (
    "Give both jobs the same data, tokenizer, seed and global batch size, and start them at the "
    "same sample."
)
_FIELDS = {
    "counted": "the loss mask",
    "labels": "the label",
    "positions": "the position",
    "views": "the attention mask, window or packing",
}


class Pairs(NamedTuple):
    """The addresses of the same tokens on both sides, without padding."""

    first: np.ndarray
    second: np.ndarray
    is_replayed: np.ndarray
    #: Whether the second side was recorded against the first.
    is_against: bool


def compare(first: Step, second: Step, is_against: bool, tally: Tally) -> Pairs | Finding:
    theirs, ours = documents_of(first), documents_of(second)
    if not theirs or not ours:
        side = "second" if theirs else "first"
        detail = f"no token of the {side} job has a gradient from the loss"
        return Finding("data", "data", detail, advice="Check its loss mask.")
    catalogue, alike = Catalogue(theirs), Catalogue(ours)
    for key in [*catalogue.entries, *alike.entries]:
        if len(catalogue.entries.get(key, ())) != len(alike.entries.get(key, ())):
            return Finding("data", "data", _mismatch(catalogue, alike), advice=_SAME_DATA)
    paired = [[*_in_order(*side, catalogue)] for side in ((first, catalogue), (second, alike))]
    at, own = (np.concatenate([document.at for document in side]) for side in paired)
    counted = first.field("counted").unique()
    counts = np.isin(at, counted.at[counted.values])
    # Padding on the left neither counts nor is seen.
    views = first.field("views").unique()
    is_real = counts | ~np.isin(at, views.at[views.values[:, 0] == 0])
    for name, what in _FIELDS.items():
        wanted, got = first.field(name).unique(), second.field(name).unique()
        both = np.isin(at, wanted.at) & np.isin(own, got.at)
        if name != "counted":
            both &= counts if name == "labels" else is_real
        if not both.any():
            continue
        values = wanted.find(at[both])[1], got.find(own[both])[1]
        differ = (values[0] != values[1]).reshape(both.sum(), -1).any(1)
        if tally.exceeds("data", name, 2 * differ.any()):
            detail = f"{what} differs at {differ.sum()} of {len(differ)} tokens, first at "
            return Finding(
                "data", "data", detail + describe(own[both][differ][0]), advice=_SAME_DATA
            )
    starts = set(second.field("replayed").at.tolist())
    replayed = np.repeat([d.start in starts for d in paired[1]], [d.length for d in paired[1]])
    return Pairs(at[is_real], own[is_real], replayed[is_real] & is_against, is_against)


def _mismatch(theirs: Catalogue, ours: Catalogue) -> str:
    counts = [sum(map(len, side.entries.values())) for side in (theirs, ours)]
    if counts[0] != counts[1]:
        return f"the first job has {counts[0]} samples in this step, and the second {counts[1]}"
    extra = (
        same[0] for k, same in ours.entries.items() if len(same) > len(theirs.entries.get(k, ()))
    )
    own = next(extra)

    def common(other: Document) -> int:
        length = min(len(own.padded), len(other.padded))
        return int(np.append(own.padded[:length] == other.padded[:length], False).argmin())

    lacking = (v[0] for k, v in theirs.entries.items() if len(v) > len(ours.entries.get(k, ())))
    nearest = max(lacking, key=common)
    if common(nearest) >= min(own.length, nearest.length):
        return (
            f"the loss mask ends the sample at {describe(own.start)} after {own.length} tokens, "
            f"and in the first job after {nearest.length}"
        )
    return f"the tokens differ, first at {describe(own.start + common(nearest))}"


def _in_order(step: Step, catalogue: Catalogue, order: Catalogue) -> Iterator[Document]:
    """Documents with the same tokens are told apart by their labels, and then their gradients."""
    blocks = sorted({b for facts in step.facts for b in facts["blocks"]}, key=places.position_of)
    gradients = [name for b in blocks if (name := f"{places.INPUT.field(b)} backward") in step]
    labels, counted = (step.field(name).unique() for name in ("labels", "counted"))
    sizes = [step.field(name).unique() for name in ("loss:output backward", *gradients[:1])]

    def traits(document: Document) -> tuple[Any, ...]:
        exact = (field.find(document.at)[1].tobytes() for field in (counted, labels))
        return *exact, sum(float(field.find(document.at)[1][:, -1].sum()) for field in sizes)

    for same in order.entries.values():
        own = catalogue.entries[key_of(same[0])]
        yield from sorted(own, key=traits) if own[1:] else own
