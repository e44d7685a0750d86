"""Finds the same tokens in two jobs, however they batch, pack and pad them.

A document is a row of a micro-batch, or one sequence of a pack. It ends at its last token that
counts into the loss, since what follows is padding or changes nothing.
"""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from npu_adapter.comparing.files import Step


class Document(NamedTuple):
    start: int  # The address of its first token.
    padded: np.ndarray  # Its tokens, with all that follow in its row or its part of the pack.
    length: int

    @property
    def at(self) -> np.ndarray:
        return self.start + np.arange(self.length)


def first_address(replica: int, micro_batch: int) -> int:
    return replica << 46 | micro_batch << 28


def describe(address: int) -> str:
    replica, rest = divmod(int(address), 1 << 46)
    micro_batch, token = divmod(rest, 1 << 28)
    return f"token {token} of micro-batch {micro_batch} on data-parallel rank {replica}"


def documents_of(step: Step) -> list[Document]:
    tokens, counted = step.field("tokens").unique(), step.field("counted").unique()
    documents = []
    for start, length in zip(*step.field("documents").unique(), strict=True):
        at = start + np.arange(length)
        found, counts = counted.find(at)
        if counts.any():
            end = np.flatnonzero(found)[counts][-1] + 1
            documents.append(Document(int(start), tokens.find(at)[1], int(end)))
    return documents


class Catalogue:
    """Of one step. Documents with the same tokens are one entry."""

    def __init__(self, documents: list[Document]) -> None:
        self.entries: dict[bytes, list[Document]] = {}
        for document in sorted(documents, key=lambda document: -document.length):
            self.entries.setdefault(key_of(document), []).append(document)

    def beginning(self, padded: np.ndarray) -> list[Document]:
        """The longest documents with which these tokens begin."""
        text = padded.tobytes()
        return next((same for key, same in self.entries.items() if text.startswith(key)), [])


def key_of(document: Document) -> bytes:
    return document.padded[: document.length].tobytes()
